// Executes one of cuDNN's operation graphs on the host.
//
// It knows nothing of attention. The real front end lowers that to products, pointwise operations
// and reductions, and this runs those from the dimensions, strides and offsets in their
// descriptors.
#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <optional>
#include <vector>

#include "tests/cuda/counting.h"
#include "tests/cuda/cudnn_descriptor.h"

namespace lockstep::doubles {

using Dimensions = std::array<int64_t, 4>;
using Addresses = std::map<int64_t, void*>;  // By a tensor's id.

struct GraphTensor {
  int64_t elements() const { return dimensions[0] * dimensions[1] * dimensions[2] * dimensions[3]; }
  int64_t element_bytes() const;

  Dimensions dimensions, strides;
  cudnnDataType_t type;
  int64_t alignment;
  bool is_virtual, by_value;
  std::optional<int64_t> ragged_offsets;  // The id of the tensor that holds the offsets.
};

struct GraphNode {
  enum Kind : uint8_t { kMatmul, kPointwise, kReduction, kTranspose };

  Kind kind;
  std::vector<int64_t> inputs;
  int64_t output;
  cudnnPointwiseMode_t mode;  // For a reduction, how it combines two values.
  int64_t axis;
  // A matmul's tensors that say, for each sequence, how much of m, n and k counts.
  std::array<std::optional<int64_t>, 3> overrides;
};

struct Graph {
  explicit Graph(const Descriptor& operation_graph);

  // Returns a task that runs the graph. Scalars that are passed by value are read now, and tensors
  // when the task runs.
  Task Bind(Addresses addresses) const;

  // Whether this is a backward pass, which has more than the two matmuls of a forward pass.
  bool IsBackward() const;
  // Whether blocks would add to one fp32 tensor as they come, in no fixed order.
  bool UsesAtomics() const;
  int64_t WorkspaceBytes(int architecture) const;
  std::vector<Launch> Launches(int architecture) const;

  std::map<int64_t, GraphTensor> tensors;
  std::map<int64_t, GraphNode> nodes;  // By their output's id.
};

}  // namespace lockstep::doubles
