// A model is a list of units, with one tensor between each and the next.
#pragma once

#include <memory>
#include <span>
#include <vector>

#include "kernels/device.h"
#include "worker/collectives/group.h"
#include "worker/model_state.h"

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

  // The last unit has no `y`.
  virtual void Forward(const Pass& pass, Tensor y) const = 0;

  // With no backward pass to follow. The last unit writes the losses.
  virtual void Evaluate(const Pass& pass, Tensor y) const { Forward(pass, y); }

  // Adds to `gradients`, and turns `flow` from the gradient of y into the gradient of x.
  virtual void Backward(const Pass& pass, ModelState::View gradients, Tensor flow) const = 0;
};

}  // namespace lockstep
