// One rank that takes whole steps with no coordinator, and shows each op to an observer.
#pragma once

#include <functional>
#include <memory>
#include <string_view>

#include "absl/functional/function_ref.h"
#include "worker/trainer.h"

namespace lockstep {

class ObservedRank {
 public:
  // The observer calls `run`, which returns when the device has finished the op.
  using Observer = std::function<void(std::string_view op, absl::FunctionRef<void()> run)>;

  // The job is for one worker, and has the micro-batch to use. The device must outlive the rank.
  static absl::StatusOr<std::unique_ptr<ObservedRank>> Create(const v1::ResolvedJob& job,
                                                              Device& device);

  absl::Status LoadInitialWeights(int threads = 1) { return trainer_->LoadInitialWeights(threads); }

  // The passes, the scan and the update.
  absl::Status Step(Observer observer);

 private:
  Observer observer_;  // Null outside a step.
  std::unique_ptr<Device> device_;
  std::unique_ptr<Trainer> trainer_;
  int64_t steps_ = 0;
};

// The FLOPs of one step, as in the PaLM paper, which counts the masked half of attention too.
double ModelFlops(const v1::ResolvedJob& job);

}  // namespace lockstep
