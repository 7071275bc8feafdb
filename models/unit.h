// A model is a list of units, with one tensor between each and the next.
#pragma once

#include <memory>
#include <span>
#include <vector>

#include "kernels/device.h"
#include "worker/collectives/group.h"
#include "worker/state/model_state.h"

namespace lockstep {

struct MicroBatch {
  Tensor ids;
  Tensor learning_ids;  // The same, with -1 for the padding token.
  Tensor targets;
  Tensor order;              // As op::EmbeddingBackward wants it.
  Tensor losses;             // The last unit writes them, one for each token.
  float gradient_scale = 0;  // The loss scale over the global batch's supervised tokens.
};

struct TensorShape {
  DType dtype;
  int64_t rows;
  int64_t cols;
};

// What is still to be added to a block's output. The norm that reads the output next can add it in
// the same pass over memory. Without `x`, nothing is.
struct Residual {
  Tensor x;
  Tensor bias;  // Optional.

  // The op that completes `output` in place. The caller may add a norm to it.
  op::ResidualNorm AddedTo(Tensor output) const {
    if (!x) return {.x = output};
    return {.x = x, .branch = output, .bias = bias, .sum = output};
  }
};

// All that one unit's two passes over one micro-batch work on.
struct Pass {
  Stream& stream;
  Group& tensor_group;
  const MicroBatch& batch;
  ModelState::View weights;
  Tensor x;                       // The unit's input. The first unit has none.
  std::span<const Tensor> saved;  // Kept from Forward to Backward.
};

// A unit keeps nothing between calls, so any schedule may drive it. It communicates only within
// its tensor-parallel group, where all ranks hold the same input, output and gradient.
class Unit {
 public:
  virtual ~Unit() = default;

  virtual std::vector<TensorShape> SavedShapes() const = 0;

  // First adds `residual` to pass.x, and returns what is still to be added to `y`. That refers to
  // the pass's saved tensors and weights. The last unit has no `y`.
  virtual Residual Forward(const Pass& pass, Residual residual, Tensor y) const = 0;

  // With no backward pass to follow. The last unit writes the losses.
  virtual Residual Evaluate(const Pass& pass, Residual residual, Tensor y) const {
    return Forward(pass, residual, y);
  }

  // Writes `gradients`, and turns `flow` from the gradient of y into the gradient of x.
  virtual void Backward(const Pass& pass, ModelState::View gradients, op::Write write,
                        Tensor flow) const = 0;
};

}  // namespace lockstep
