// Runs a stage's units over a step's micro-batches, in the 1F1B order.
#pragma once

#include <utility>
#include <vector>

#include "absl/functional/function_ref.h"
#include "models/model.h"
#include "worker/batches.h"
#include "worker/parallel/replicas.h"

namespace lockstep {

// A stage runs ahead by one forward pass for each stage after it, and then alternates forward and
// backward. So it holds the activations of at most as many micro-batches as there are stages.
class Executor {
 public:
  struct Step {
    const Batches& batches;
    const Groups& groups;
    Replicas& replicas;
    Stream& stream;
  };

  // With `recompute`, a block keeps only its input, and runs forward again before it runs backward.
  Executor(Model model, const ModelState& state, int micro_batches, bool recompute,
           MemoryPlan& plan);

  const Workload& workload() const { return model_.workload; }

  void QueueConstants(Stream& stream) const { model_.QueueConstants(stream); }

  // `before_reduction` is called when a unit's own gradients are about to be reduced.
  using Hook = absl::FunctionRef<void(int unit, int micro_batch)>;
  void QueueStep(const Step& step, Hook before_reduction);

  // Only the losses.
  void QueueEvaluation(const Step& step) const;

 private:
  // Of one unit and micro-batch.
  struct Activations {
    Tensor x;
    std::vector<Tensor> saved;
  };

  bool Recomputes(int unit) const {
    return recompute_ && state_.table()[unit].kind == UnitLayout::kBlock;
  }
  const Activations& At(int micro, int unit) const {
    return in_flight_[micro % in_flight_.size()][unit];
  }
  Tensor OutputOf(int micro, int unit) const {
    return unit + 1 < state_.units() ? At(micro, unit + 1).x : output_;
  }
  Pass PassOver(const Step& step, const MicroBatch& batch, int micro, int unit) const;
  Residual RunUnitForward(const Step& step, int micro, int unit, Residual residual);
  // Returns a unit's residual for the next unit to add, or else adds it now and returns none.
  Residual HandOn(const Step& step, int micro, int unit, Residual residual) const;
  void Forward(const Step& step, int micro);
  void Backward(const Step& step, int micro, Hook before_reduction);
  // With the stage before (-1) or after (1), if there is one. Either tensor may be absent.
  void Exchange(const Step& step, int direction, Tensor send, Tensor receive) const;

  const Model model_;
  const ModelState& state_;
  const int micro_batches_;
  const int ahead_;
  const bool recompute_;
  std::vector<std::vector<Activations>> in_flight_;
  std::vector<Tensor> recomputed_;      // What one block saves.
  std::pair<int, int> recomputed_for_;  // Its micro-batch and unit.
  Tensor output_;                       // For the next stage.
  Tensor flow_;
};

}  // namespace lockstep
