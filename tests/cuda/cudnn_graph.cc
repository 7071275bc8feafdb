// Reads a graph from its descriptors, and says what it would cost.
#include "tests/cuda/cudnn_graph.h"

#include <algorithm>
#include <ranges>

namespace lockstep::doubles {
namespace {

Dimensions Padded(std::vector<int64_t> values) {
  Require(values.size() == 4 || values == std::vector<int64_t>{1},
          "a tensor has four dimensions, or is one number");
  values.resize(4, 1);
  return {values[0], values[1], values[2], values[3]};
}

// Adds a tensor to the graph, and returns its id.
int64_t AddTensor(const Descriptor& tensor, Graph& graph) {
  GraphTensor read = {.dimensions = Padded(tensor.List<int64_t>(CUDNN_ATTR_TENSOR_DIMENSIONS)),
                      .strides = Padded(tensor.List<int64_t>(CUDNN_ATTR_TENSOR_STRIDES)),
                      .type = tensor.Get<cudnnDataType_t>(CUDNN_ATTR_TENSOR_DATA_TYPE),
                      .alignment = tensor.Get<int64_t>(CUDNN_ATTR_TENSOR_BYTE_ALIGNMENT),
                      .is_virtual = tensor.Flag(CUDNN_ATTR_TENSOR_IS_VIRTUAL),
                      .by_value = tensor.Flag(CUDNN_ATTR_TENSOR_IS_BY_VALUE)};
  if (tensor.Has(CUDNN_ATTR_TENSOR_RAGGED_OFFSET_DESC))
    read.ragged_offsets = AddTensor(tensor.Child(CUDNN_ATTR_TENSOR_RAGGED_OFFSET_DESC), graph);
  const auto id = tensor.Get<int64_t>(CUDNN_ATTR_TENSOR_UNIQUE_ID);
  graph.tensors[id] = read;
  return id;
}

GraphNode ReadNode(const Descriptor& operation, Graph& graph) {
  const auto tensor = [&](cudnnBackendAttributeName_t name) {
    return AddTensor(operation.Child(name), graph);
  };
  if (operation.kind == CUDNN_BACKEND_OPERATION_MATMUL_DESCRIPTOR) {
    GraphNode node = {
        GraphNode::kMatmul,
        {tensor(CUDNN_ATTR_OPERATION_MATMUL_ADESC), tensor(CUDNN_ATTR_OPERATION_MATMUL_BDESC)},
        tensor(CUDNN_ATTR_OPERATION_MATMUL_CDESC)};
    for (int side = 0; const auto name : {CUDNN_ATTR_OPERATION_MATMUL_GEMM_M_OVERRIDE_DESC,
                                          CUDNN_ATTR_OPERATION_MATMUL_GEMM_N_OVERRIDE_DESC,
                                          CUDNN_ATTR_OPERATION_MATMUL_GEMM_K_OVERRIDE_DESC}) {
      if (operation.Has(name)) node.overrides[side] = tensor(name);
      ++side;
    }
    return node;
  }
  if (operation.kind == CUDNN_BACKEND_OPERATION_POINTWISE_DESCRIPTOR) {
    const Descriptor& how = operation.Child(CUDNN_ATTR_OPERATION_POINTWISE_PW_DESCRIPTOR);
    GraphNode node = {.kind = GraphNode::kPointwise,
                      .output = tensor(CUDNN_ATTR_OPERATION_POINTWISE_YDESC),
                      .mode = how.Get<cudnnPointwiseMode_t>(CUDNN_ATTR_POINTWISE_MODE)};
    if (node.mode == CUDNN_POINTWISE_GEN_INDEX)
      node.axis = how.Get<int64_t>(CUDNN_ATTR_POINTWISE_AXIS);
    for (const auto name :
         {CUDNN_ATTR_OPERATION_POINTWISE_XDESC, CUDNN_ATTR_OPERATION_POINTWISE_BDESC,
          CUDNN_ATTR_OPERATION_POINTWISE_TDESC}) {
      if (operation.Has(name)) node.inputs.push_back(tensor(name));
    }
    return node;
  }
  if (operation.kind == CUDNN_BACKEND_OPERATION_REDUCTION_DESCRIPTOR) {
    const auto how = operation.Child(CUDNN_ATTR_OPERATION_REDUCTION_DESC)
                         .Get<cudnnReduceTensorOp_t>(CUDNN_ATTR_REDUCTION_OPERATOR);
    Require(how == CUDNN_REDUCE_TENSOR_ADD || how == CUDNN_REDUCE_TENSOR_MAX,
            "the double reduces by sum or maximum");
    return {GraphNode::kReduction,
            {tensor(CUDNN_ATTR_OPERATION_REDUCTION_XDESC)},
            tensor(CUDNN_ATTR_OPERATION_REDUCTION_YDESC),
            how == CUDNN_REDUCE_TENSOR_ADD ? CUDNN_POINTWISE_ADD : CUDNN_POINTWISE_MAX};
  }
  Require(operation.kind == CUDNN_BACKEND_OPERATION_RESHAPE_DESCRIPTOR,
          "the double knows this kind of operation");
  const GraphNode node = {GraphNode::kTranspose,
                          {tensor(CUDNN_ATTR_OPERATION_RESHAPE_XDESC)},
                          tensor(CUDNN_ATTR_OPERATION_RESHAPE_YDESC)};
  const auto [batch, heads, rows, cols] = graph.tensors.at(node.inputs[0]).dimensions;
  Require(graph.tensors.at(node.output).dimensions == Dimensions{batch, heads, cols, rows},
          "the double reshapes only to transpose");
  return node;
}

auto MatmulsOf(const Graph& graph) {
  return std::views::values(graph.nodes) |
         std::views::filter([](const GraphNode& node) { return node.kind == GraphNode::kMatmul; });
}

// Returns the bytes of the 16-bit gradients of all scores, where the library would keep them for a
// second kernel.
int64_t ScoreBytes(const Graph& graph, int architecture) {
  if (!graph.IsBackward() || graph.UsesAtomics() || architecture / 10 == 10) return 0;
  for (const GraphNode& node : std::views::values(graph.nodes)) {
    if (node.kind == GraphNode::kPointwise && node.mode == CUDNN_POINTWISE_EXP)
      return 2 * graph.tensors.at(node.output).elements();
  }
  Violation("a backward graph computes its probabilities again");
}

}  // namespace

int64_t GraphTensor::element_bytes() const {
  if (type == CUDNN_DATA_HALF || type == CUDNN_DATA_BFLOAT16) return 2;
  return type == CUDNN_DATA_INT64 ? 8 : 4;
}

Graph::Graph(const Descriptor& operation_graph) {
  for (const auto& operation : operation_graph.At(CUDNN_ATTR_OPERATIONGRAPH_OPS).children) {
    const GraphNode node = ReadNode(*operation, *this);
    nodes[node.output] = node;
  }
}

bool Graph::IsBackward() const { return std::ranges::distance(MatmulsOf(*this)) > 2; }

bool Graph::UsesAtomics() const {
  return std::ranges::any_of(MatmulsOf(*this), [&](const GraphNode& node) {
    const GraphTensor& output = tensors.at(node.output);
    return !output.is_virtual && output.type == CUDNN_DATA_FLOAT;
  });
}

int64_t Graph::WorkspaceBytes(int architecture) const {
  return 256 + ScoreBytes(*this, architecture);
}

// Products count in full, with no credit for the mask. That stands in for the softmax, which keeps
// a fused kernel well below a product's rate. A backward pass is a launch for the sums of d_y y,
// the main one, and one that finishes d_q. Only the unmasked half of the scores goes through
// memory.
std::vector<Launch> Graph::Launches(int architecture) const {
  Launch main;
  for (const GraphNode& node : MatmulsOf(*this))
    main.flops +=
        2.0 * tensors.at(node.output).elements() * tensors.at(node.inputs[0]).dimensions[3];
  double query_bytes = 0;
  for (const GraphTensor& tensor : std::views::values(tensors)) {
    if (tensor.is_virtual || tensor.by_value) continue;
    const auto bytes = static_cast<double>(tensor.elements() * tensor.element_bytes());
    main.bytes += bytes;
    if (tensor.element_bytes() == 2) query_bytes = std::max(query_bytes, bytes);
  }
  if (!IsBackward()) return {main};
  const double scores = ScoreBytes(*this, architecture) / 2.0;
  main.bytes += scores;
  return {{.bytes = 2 * query_bytes},
          main,
          {.bytes = scores > 0 ? scores + query_bytes : 3 * query_bytes}};
}

}  // namespace lockstep::doubles
