// One rank's part of the numerical contract. It knows nothing of the coordinator but its messages.
#pragma once

#include <memory>

#include "absl/status/statusor.h"
#include "proto/control.pb.h"
#include "worker/batches.h"
#include "worker/optimizer/gradient_scan.h"
#include "worker/parallel/audit.h"
#include "worker/parallel/executor.h"
#include "worker/state/shard_writer.h"
#include "worker/state/state_loader.h"

namespace lockstep {

class Trainer {
 public:
  // Allocates all that the rank will ever use. The device must outlive the trainer.
  static absl::StatusOr<std::unique_ptr<Trainer>> Create(const v1::ResolvedJob& job, int rank,
                                                         Device& device);

  // What Create would allocate, but for the workspace, and what decides the size of that.
  static std::pair<Inventory, Workload> Plan(const v1::ResolvedJob& job, int rank, bool on_host);

  // One of these two comes first. A damaged checkpoint is DATA_LOSS.
  absl::Status LoadInitialWeights();
  absl::Status LoadCheckpoint(const std::string& folder, int64_t step);

  // Forward, backward, reduction and scan. Changes nothing but the gradients. An overflow is part
  // of the vote, and no error.
  absl::StatusOr<v1::Vote> ComputeVote(const v1::StepOrder& order, const Groups& groups);

  absl::StatusOr<v1::Vote> Validate(const v1::StepOrder& order, const Groups& groups);

  // Rehearses a corruption, in the steps to come.
  void ArmBitFlips() { flips_armed_ = true; }

  // Queues the update, if the decision is to apply the step. It first waits while IsSaving().
  void Apply(const v1::Decision& decision);

  // Another thread writes the state as it is now, and then calls `report`.
  absl::Status StartCheckpoint(const v1::CheckpointOrder& order,
                               std::function<void(const v1::ShardReport&)> report);

  bool IsSaving() const { return writer_.reading_state(); }

  const ModelState& state() const { return state_; }

 private:
  Trainer(const v1::ResolvedJob& job, int rank, bool on_host);

  absl::Status Allocate(Device& device);
  void AddLoss(const Batches& batches, v1::Vote& vote) const;
  // It leaves half of the timeout to the step, so that slow storage does not look like a hung rank.
  void ReleaseState() { writer_.Release(timeout_ / 2); }
  void QueueDrills(int64_t step, int unit);
  absl::StatusOr<absl::Duration> RunPasses(const v1::StepOrder& order, const Groups& groups);

  const v1::ResolvedJob job_;
  const v1::JobSpec& spec_ = job_.spec();
  const int rank_;
  const Position position_;
  const absl::Duration timeout_;

  bool flips_armed_ = false;

  MemoryPlan plan_;
  ModelState state_;
  Batches batches_;
  Batches validation_;
  Executor executor_;
  GradientScan local_scan_;
  GradientScan reduced_scan_;
  Audit audit_;
  StateLoader loader_;
  ShardWriter writer_;
  Tensor workspace_;
  std::unique_ptr<Stream> stream_;
  Replicas replicas_;
};

}  // namespace lockstep
