// Computes a graph: every tensor is held dense and in fp32, and rounded to its own type.
#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <algorithm>
#include <cmath>
#include <random>
#include <ranges>

#include "tests/cuda/cudnn_graph.h"

namespace lockstep::doubles {
namespace {

using Values = std::vector<float>;

float RoundTo(cudnnDataType_t type, float value) {
  if (type == CUDNN_DATA_HALF) return __half(value);
  if (type == CUDNN_DATA_BFLOAT16) return __nv_bfloat16(value);
  return value;
}

// Calls `visit` with the address as a pointer to the type.
template <typename Visit>
void WithPointer(cudnnDataType_t type, void* address, Visit visit) {
  if (type == CUDNN_DATA_HALF) return visit(static_cast<__half*>(address));
  if (type == CUDNN_DATA_BFLOAT16) return visit(static_cast<__nv_bfloat16*>(address));
  if (type == CUDNN_DATA_INT32) return visit(static_cast<int32_t*>(address));
  Require(type == CUDNN_DATA_FLOAT, "the double knows this type");
  visit(static_cast<float*>(address));
}

// Calls visit(batch, head, row) for each row, in order.
template <typename Visit>
void ForEachRow(const Dimensions& shape, Visit visit) {
  for (int64_t batch = 0; batch < shape[0]; ++batch) {
    for (int64_t head = 0; head < shape[1]; ++head) {
      for (int64_t row = 0; row < shape[2]; ++row) visit(batch, head, row);
    }
  }
}

// Returns where the row of a `small` tensor lies that matches a row of a `large` one. A dimension
// of 1 is broadcast, and fewer heads are each shared by a group of neighbours.
int64_t Partner(const Dimensions& large, const Dimensions& small, int64_t batch, int64_t head,
                int64_t row) {
  return ((batch * small[0] / large[0] * small[1] + head * small[1] / large[1]) * small[2] +
          row * small[2] / large[2]) *
         small[3];
}

float Apply(cudnnPointwiseMode_t mode, float x, float b, float t) {
  switch (mode) {
    case CUDNN_POINTWISE_IDENTITY:
      return x;
    case CUDNN_POINTWISE_ADD:
      return x + b;
    case CUDNN_POINTWISE_SUB:
      return x - b;
    case CUDNN_POINTWISE_MUL:
      return x * b;
    case CUDNN_POINTWISE_DIV:
      return x / b;
    case CUDNN_POINTWISE_MAX:
      return std::max(x, b);
    case CUDNN_POINTWISE_EXP:
      return std::exp(x);
    case CUDNN_POINTWISE_LOG:
      return std::log(x);
    case CUDNN_POINTWISE_CMP_LT:
      return x < b;
    case CUDNN_POINTWISE_CMP_GT:
      return x > b;
    case CUDNN_POINTWISE_CMP_GE:
      return x >= b;
    case CUDNN_POINTWISE_LOGICAL_AND:
      return x != 0 && b != 0;
    case CUDNN_POINTWISE_BINARY_SELECT:
      return t != 0 ? x : b;
    default:
      Violation("the double knows this pointwise mode");
  }
}

class Execution {
 public:
  Execution(const Graph& graph, const Addresses& addresses, std::map<int64_t, Values> scalars)
      : graph_(graph), addresses_(addresses), values_(std::move(scalars)) {}

  void Run() {
    for (const auto& [id, node] : graph_.nodes) {
      if (node.overrides[0]) lengths_ = Evaluate(*node.overrides[0]);
    }
    // Every input is read before any output is written.
    for (const int64_t id : std::views::keys(graph_.nodes)) Evaluate(id);
    for (const int64_t id : std::views::keys(graph_.nodes)) {
      if (graph_.tensors.at(id).is_virtual) continue;
      ForEachElement(
          id, [&]<typename T>(T& stored, int64_t at) { stored = static_cast<T>(values_[id][at]); });
    }
  }

 private:
  const Dimensions& ShapeOf(int64_t id) const { return graph_.tensors.at(id).dimensions; }

  // Calls visit(the element in device memory, its dense index). A ragged tensor has each sequence
  // at its own offset, and only as many tokens of it as the graph's lengths say.
  template <typename Visit>
  void ForEachElement(int64_t id, Visit visit) {
    const GraphTensor& tensor = graph_.tensors.at(id);
    const Dimensions& strides = tensor.strides;
    WithPointer(tensor.type, addresses_.at(id), [&](auto* data) {
      for (int64_t batch = 0; batch < tensor.dimensions[0]; ++batch) {
        Dimensions used = tensor.dimensions;
        int64_t start = batch * strides[0];
        if (tensor.ragged_offsets) {
          const auto* offsets = static_cast<const int64_t*>(addresses_.at(*tensor.ragged_offsets));
          Require(graph_.tensors.at(*tensor.ragged_offsets).type == CUDNN_DATA_INT64 &&
                      IsDeviceMemory(offsets, 8 * (used[0] + 1)),
                  "ragged offsets are int64, in device memory");
          const int tokens = strides[3] == 1 ? 2 : 3;
          const auto length = static_cast<int64_t>(lengths_.at(batch));
          Require(length >= 0 && length <= used[tokens] &&
                      offsets[batch] + length * strides[tokens] <= offsets[batch + 1],
                  "a sequence fits its dimension, and ends before the next begins");
          start = offsets[batch];
          used[tokens] = length;
          if (length == 0) continue;
        }
        int64_t extent = 1;
        for (int axis = 1; axis < 4; ++axis) extent += (used[axis] - 1) * strides[axis];
        Require(IsDeviceMemory(data + start, extent * sizeof *data),
                "a tensor lies within one device allocation");
        ForEachRow({1, used[1], used[2], used[3]}, [&](int64_t, int64_t head, int64_t row) {
          const int64_t dense = Partner(tensor.dimensions, tensor.dimensions, batch, head, row);
          for (int64_t col = 0; col < used[3]; ++col)
            visit(data[start + head * strides[1] + row * strides[2] + col * strides[3]],
                  dense + col);
        });
      }
    });
  }

  const Values& Evaluate(int64_t id) {
    if (const auto known = values_.find(id); known != values_.end()) return known->second;
    const GraphTensor& tensor = graph_.tensors.at(id);
    Values values(tensor.elements());
    if (const auto node = graph_.nodes.find(id); node == graph_.nodes.end()) {
      ForEachElement(
          id, [&](const auto& stored, int64_t at) { values[at] = static_cast<float>(stored); });
    } else {
      Compute(node->second, values);
      if (tensor.element_bytes() == 2) {
        for (float& value : values) value = RoundTo(tensor.type, value);
      }
    }
    return values_[id] = std::move(values);
  }

  void Compute(const GraphNode& node, Values& out) {
    switch (node.kind) {
      case GraphNode::kMatmul:
        return Multiply(node, out);
      case GraphNode::kPointwise:
        return Map(node, out);
      case GraphNode::kReduction:
        return Reduce(node, out);
      case GraphNode::kTranspose:
        return Transpose(node, out);
    }
  }

  // Tensor cores take both factors in 16 bits, and add in fp32.
  void Multiply(const GraphNode& node, Values& out) {
    const Dimensions &left = ShapeOf(node.inputs[0]), &right = ShapeOf(node.inputs[1]),
                     &shape = ShapeOf(node.output);
    Require(left[2] == shape[2] && right[3] == shape[3] && left[3] == right[2] &&
                shape[1] % right[1] == 0,
            "the shapes of a product agree");
    const Values &a = Evaluate(node.inputs[0]), &b = Evaluate(node.inputs[1]);
    const cudnnDataType_t narrow = graph_.tensors.at(node.inputs[1]).type;
    const GraphTensor& output = graph_.tensors.at(node.output);
    const bool atomic = !output.is_virtual && output.type == CUDNN_DATA_FLOAT;
    static std::minstd_rand luck(std::random_device{}());
    ForEachRow(shape, [&](int64_t batch, int64_t head, int64_t row) {
      const auto side = [&](int which, int64_t whole) {
        return node.overrides[which]
                   ? static_cast<int64_t>(Evaluate(*node.overrides[which]).at(batch))
                   : whole;
      };
      if (row >= side(0, shape[2])) return;
      const int64_t n = side(1, shape[3]), k = side(2, left[3]);
      const float* factors = &a[Partner(shape, left, batch, head, row)];
      const float* matrix = &b[Partner(shape, right, batch, head, 0)];
      float* sums = &out[Partner(shape, shape, batch, head, row)];
      const int64_t first = atomic ? luck() : 0;
      for (int64_t turn = 0; turn < k; ++turn) {
        const int64_t i = (first + turn) % k;
        const float factor = RoundTo(narrow, factors[i]);
        for (int64_t col = 0; col < n; ++col) sums[col] += factor * matrix[i * shape[3] + col];
      }
    });
  }

  void Map(const GraphNode& node, Values& out) {
    const Dimensions& shape = ShapeOf(node.output);
    ForEachRow(shape, [&](int64_t batch, int64_t head, int64_t row) {
      float* results = &out[Partner(shape, shape, batch, head, row)];
      if (node.mode == CUDNN_POINTWISE_GEN_INDEX) {
        for (int64_t col = 0; col < shape[3]; ++col)
          results[col] = static_cast<float>(Dimensions{batch, head, row, col}.at(node.axis));
        return;
      }
      // If the mode has fewer than three inputs, the last one is repeated.
      const float* rows[3];
      int64_t steps[3];
      for (size_t i = 0; i < 3; ++i) {
        const int64_t id = node.inputs[std::min(i, node.inputs.size() - 1)];
        rows[i] = &Evaluate(id)[Partner(shape, ShapeOf(id), batch, head, row)];
        steps[i] = ShapeOf(id)[3] == 1 ? 0 : 1;
      }
      for (int64_t col = 0; col < shape[3]; ++col)
        results[col] = Apply(node.mode, rows[0][col * steps[0]], rows[1][col * steps[1]],
                             rows[2][col * steps[2]]);
    });
  }

  void Reduce(const GraphNode& node, Values& out) {
    const Dimensions &from = ShapeOf(node.inputs[0]), &to = ShapeOf(node.output);
    const Values& in = Evaluate(node.inputs[0]);
    if (node.mode == CUDNN_POINTWISE_MAX) std::ranges::fill(out, -INFINITY);
    ForEachRow(from, [&](int64_t batch, int64_t head, int64_t row) {
      const float* terms = &in[Partner(from, from, batch, head, row)];
      float* results = &out[Partner(from, to, batch, head, row)];
      for (int64_t col = 0; col < from[3]; ++col) {
        float& result = results[to[3] == 1 ? 0 : col];
        result = Apply(node.mode, result, terms[col], 0);
      }
    });
  }

  void Transpose(const GraphNode& node, Values& out) {
    const Dimensions &from = ShapeOf(node.inputs[0]), &to = ShapeOf(node.output);
    const Values& in = Evaluate(node.inputs[0]);
    ForEachRow(to, [&](int64_t batch, int64_t head, int64_t row) {
      const float* column = &in[Partner(from, from, batch, head, 0) + row];
      float* results = &out[Partner(to, to, batch, head, row)];
      for (int64_t col = 0; col < to[3]; ++col) results[col] = column[col * from[3]];
    });
  }

  const Graph& graph_;
  const Addresses& addresses_;
  std::map<int64_t, Values> values_;
  Values lengths_;
};

}  // namespace

Task Graph::Bind(Addresses addresses) const {
  std::map<int64_t, Values> scalars;
  for (const auto& [id, tensor] : tensors) {
    if (tensor.is_virtual) continue;
    Require(addresses.contains(id), "every tensor that is not virtual has an address");
    if (tensor.by_value) {
      WithPointer(tensor.type, addresses[id],
                  [&](auto* value) { scalars[id] = {static_cast<float>(*value)}; });
    } else if (!nodes.contains(id) ||
               tensor.element_bytes() == 2) {  // The front end places the others.
      Require(reinterpret_cast<uintptr_t>(addresses[id]) % tensor.alignment == 0,
              "a tensor is as aligned as its descriptor says");
    }
  }
  return [this, addresses = std::move(addresses), scalars] {
    Execution(*this, addresses, scalars).Run();
    return true;
  };
}

}  // namespace lockstep::doubles
