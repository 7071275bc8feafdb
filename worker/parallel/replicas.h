// The traffic between ranks that hold the same parameters, at every ZeRO stage: weights come in
// before a unit runs, and gradients go out after it.
#pragma once

#include <array>
#include <memory>
#include <vector>

#include "absl/status/statusor.h"
#include "worker/collectives/group.h"
#include "worker/state/model_state.h"

namespace lockstep {

// Data-parallel traffic goes on a second stream, while the compute stream works on a neighbouring
// unit. Events order the two streams, and a stream that waits for the other shares its failure.
class Replicas {
 public:
  // All four arguments must outlive the result.
  static absl::StatusOr<std::unique_ptr<Replicas>> Open(const ModelState& state,
                                                        const Groups& groups, Device& device,
                                                        Stream& compute);

  // After an update only the shards of the weights are current, so each step gathers them anew.
  void BeginStep();

  // Each step overwrites the gradients that it computes, and padding and unused positions keep
  // these zeros. This waits for the first step, so that a rank that only evaluates never touches
  // the pages.
  void ZeroGradientsOnce();
  // Has that done once more, since a fault may have hit the zeros too.
  void DoubtZeros() { gradients_zeroed_ = false; }

  // Makes the compute stream wait for the weights of `unit`, and starts to gather those of `next`,
  // if there is such a unit.
  void FetchWeights(int unit, int next);

  // Makes the compute stream wait until the unit's gradient buffer is free.
  void BeforeBackward(int unit);

  // Whether the unit's gradients must leave their buffer after each micro-batch, since other blocks
  // use it too.
  bool ReducesEachMicroBatch(int unit) const {
    return state_.UsesSharedBuffer(Role::kGradients, unit);
  }

  // Starts to sum a unit's gradients over the ranks. If the gradients are sharded, `write` says
  // whether the sum replaces the shard or is added to it. ZeRO groups add their shards to one
  // another's only in the `last` of a step's calls for the unit.
  void Reduce(int unit, op::Write write, bool last);

  // Whether any gradient has terms from other ranks. If not, Finish() need not be called.
  bool ChangesGradients() const;

  // Whatever is queued on the compute stream afterwards sees the step's final gradient in the
  // shards.
  void Finish();

  // Sends ModelState::Essentials() to the rank that has the same part in copy `peer` of the state,
  // or receives them from it. What is queued on the compute stream afterwards waits for that.
  enum class Direction : uint8_t { kSend, kReceive };
  void TransferState(Direction direction, int peer);

  absl::Duration blocked() const { return traffic_->blocked(); }

 private:
  Replicas(const ModelState& state, const Groups& groups, Stream& compute)
      : state_(state), groups_(groups), compute_(compute), gathered_(state.units()) {}

  void Gather(int unit);
  void GatherRole(Role role, int unit);
  void SumWithinTensorGroup(int unit);
  void SumOverReplicas(int unit, op::Write write, bool last);
  void TakeFirstCopies(int unit);
  Tensor GradientOf(const Parameter& parameter, int unit) const;
  void MakeTrafficWaitForCompute();
  void MakeComputeWaitForTraffic();
  void MakeComputeWaitFor(const StreamEvent& event);

  const ModelState& state_;
  const Groups& groups_;
  Stream& compute_;
  std::unique_ptr<Stream> traffic_;
  std::unique_ptr<StreamEvent> handover_;

  // For each unit: whether its whole weights are there or on their way, and when they have arrived.
  std::vector<bool> gathered_;
  std::vector<std::unique_ptr<StreamEvent>> arrivals_;

  // For each shared buffer: whether gradients are leaving it, and when they have left.
  std::array<bool, ModelState::kSharedBuffers> departing_ = {};
  std::array<std::unique_ptr<StreamEvent>, ModelState::kSharedBuffers> departures_;

  bool gradients_zeroed_ = false;
};

}  // namespace lockstep
