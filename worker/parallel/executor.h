// Runs the model's units over a step's micro-batches, and reduces the gradients.
#pragma once

#include <memory>
#include <vector>

#include "absl/functional/function_ref.h"
#include "worker/collectives/group.h"
#include "worker/data/batches.h"
#include "worker/model/unit.h"

namespace lockstep {

// A rank's two streams. Gradients are reduced on the second while the backward pass goes on.
struct Lanes {
  std::unique_ptr<Stream> compute;
  std::unique_ptr<Stream> reduce;
  std::unique_ptr<Event> handover;
};

class Executor {
 public:
  Executor(Model model, const ModelState& state, MemoryPlan& plan);

  const Workload& workload() const { return model_.workload; }

  // Queues all of it, starting from zero gradients. `before_reduction` is called as each unit's own
  // gradients are complete.
  void QueueStep(const Batches& batches, const Groups& groups, const Lanes& lanes,
                 absl::FunctionRef<void(int unit)> before_reduction) const;

  // Whatever is queued on the compute stream afterwards sees the sums.
  static void JoinReductions(const Lanes& lanes);

 private:
  const Model model_;
  const ModelState& state_;
  std::vector<Tensor>
      boundaries_;  // Each unit's input, then the last one's output. Both ends are absent.
  std::vector<std::vector<Tensor>> saved_;
  Tensor flow_;
};

}  // namespace lockstep
