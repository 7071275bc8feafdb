// One rank's part of the numerical contract. It knows nothing of the coordinator but its messages.
#pragma once

#include <memory>

#include "absl/status/statusor.h"
#include "proto/control.pb.h"
#include "worker/checkpoint/state_io.h"
#include "worker/data/batches.h"
#include "worker/optimizer/gradient_scan.h"
#include "worker/parallel/executor.h"

namespace lockstep {

class Trainer {
 public:
  // Allocates all that the rank will ever use, and loads the initial weights. The device must
  // outlive the trainer.
  static absl::StatusOr<std::unique_ptr<Trainer>> Create(const v1::ResolvedJob& job, int rank,
                                                         Device& device);

  // Forward, backward, reduction and scan. Changes nothing but the gradients. An overflow is part
  // of the vote, and no error.
  absl::StatusOr<v1::Vote> ComputeVote(const v1::StepOrder& order, const Groups& groups);

  // Queues the update, if the decision is to apply the step.
  void Apply(const v1::Decision& decision);

  // A failure to write is in the result's `error`.
  v1::Shard WriteShard(const v1::Decision& decision);

  const ModelState& state() const { return state_; }

 private:
  Trainer(const v1::ResolvedJob& job, int rank, Corpus corpus);

  absl::Status Allocate(Device& device);
  void QueueDrills(int64_t step, int unit);

  const v1::JobSpec spec_;
  const int rank_;
  const Position position_;
  const absl::Duration timeout_;

  MemoryPlan plan_;
  ModelState state_;
  Batches batches_;
  Executor executor_;
  GradientScan local_scan_;
  GradientScan reduced_scan_;
  StateIo io_;
  Tensor workspace_;
  Lanes lanes_;
};

}  // namespace lockstep
