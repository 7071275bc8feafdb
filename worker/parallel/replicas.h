// The traffic between data-parallel replicas, at every ZeRO stage: weights in, and gradients out.
#pragma once

#include <memory>
#include <vector>

#include "worker/collectives/group.h"
#include "worker/state/model_state.h"

namespace lockstep {

// It all goes on a second stream, while the compute stream works on a neighbouring unit.
class Replicas {
 public:
  explicit Replicas(const ModelState& state) : state_(state), gathered_(state.units()) {}

  // `compute` must outlive this object.
  absl::Status Open(Device& device, Stream& compute);

  // Starts from weights of which only the shards are sure to be current.
  void BeginStep(const Groups& groups);
  // Each step sets the gradients that it computes, and padding and unused positions keep these
  // zeros. It waits for a step, so that a rank that only loads or evaluates never touches the
  // pages.
  void ZeroGradientsOnce();

  // Before a pass over `unit`. It also sends for the weights of `next`, if there is such a unit.
  void FetchWeights(int unit, int next);

  void BeforeBackward(int unit);

  // Whether a unit's gradients cannot wait in their buffer for the next micro-batch.
  bool ReducesEachMicroBatch(int unit) const { return state_.TakesTurns(Role::kGradients, unit); }
  // `write` is for the shard, where that is apart from the unit's whole buffer.
  void Reduce(int unit, op::Write write);

  // Whatever is queued on the compute stream afterwards sees the step's whole gradient in the
  // shards.
  void Finish();

  absl::Duration blocked() const { return traffic_->blocked(); }

 private:
  void Gather(int unit);
  void TakeFirstCopies(int unit);
  void FollowCompute();
  void MakeComputeWaitFor(const StreamEvent& event);

  const ModelState& state_;
  const Groups* groups_ = nullptr;  // Of the step.
  Stream* compute_ = nullptr;
  std::unique_ptr<Stream> traffic_;
  std::unique_ptr<StreamEvent> handover_;
  std::vector<std::unique_ptr<StreamEvent>> arrivals_;           // Of each unit's weights.
  std::unique_ptr<StreamEvent> departures_[ModelState::kSlots];  // Of the gradients in each slot.
  std::vector<bool> gathered_;                                   // Or on its way.
  bool departing_[ModelState::kSlots] = {};
  bool gradients_zeroed_ = false;
};

}  // namespace lockstep
