#include "worker/parallel/replicas.h"

#include <algorithm>

#include "base/status_macros.h"

namespace lockstep {

absl::Status Replicas::Open(Device& device, Stream& compute) {
  compute_ = &compute;
  ASSIGN_OR_RETURN(traffic_, device.NewSideStream());
  ASSIGN_OR_RETURN(handover_, device.NewEvent());
  arrivals_.resize(state_.units());
  for (std::unique_ptr<StreamEvent>& event : arrivals_) {
    ASSIGN_OR_RETURN(event, device.NewEvent());
  }
  for (std::unique_ptr<StreamEvent>& event : departures_) {
    ASSIGN_OR_RETURN(event, device.NewEvent());
  }
  return absl::OkStatus();
}

void Replicas::BeginStep(const Groups& groups) {
  groups_ = &groups;
  gathered_.assign(gathered_.size(), false);
}

void Replicas::ZeroGradientsOnce() {
  if (std::exchange(gradients_zeroed_, true)) return;
  for (int unit = 0; unit < state_.units(); ++unit)
    compute_->Run(op::Fill{state_.Whole(Role::kGradients, unit), 0});
}

void Replicas::FetchWeights(int unit, int next) {
  if (state_.position().zero == 0) return;
  Gather(unit);
  MakeComputeWaitFor(*arrivals_[unit]);
  if (next >= 0 && next < state_.units()) Gather(next);
}

void Replicas::Gather(int unit) {
  if (gathered_[unit]) return;
  FollowCompute();  // Which has then updated the shard, and finished with what the buffer held.
  if (state_.TakesTurns(Role::kWeights, unit)) {
    for (int other = unit % ModelState::kSlots; other < state_.units();
         other += ModelState::kSlots) {
      if (state_.TakesTurns(Role::kWeights, other)) gathered_[other] = false;
    }
  }
  if (state_.IsSharded(Role::kWeights))
    traffic_->Run(
        op::Copy{state_.Shard(Role::kWeights, unit), state_.PartOfWhole(Role::kWeights, unit)});
  groups_->data->AllGather(*traffic_, state_.Whole(Role::kWeights, unit));
  traffic_->Record(*arrivals_[unit]);
  gathered_[unit] = true;
}

void Replicas::BeforeBackward(int unit) {
  if (!ReducesEachMicroBatch(unit)) return;
  const int slot = unit % ModelState::kSlots;
  if (std::exchange(departing_[slot], false)) MakeComputeWaitFor(*departures_[slot]);
}

void Replicas::Reduce(int unit, op::Write write) {
  for (const Parameter* parameter : state_.InWhole(unit).parameters) {
    if (parameter->partial)
      groups_->kv->AllReduce(
          *compute_,
          state_.Whole(Role::kGradients, unit).Elements(parameter->offset, parameter->size()));
  }
  if (state_.position().data.size == 1) return;
  FollowCompute();
  const Tensor whole = state_.Whole(Role::kGradients, unit);
  // The two stages cut a mirrored tensor into shards at different places, so each needs all of it.
  if (state_.position().zero == 0 ||
      std::ranges::any_of(state_.table()[unit].parameters, &Parameter::mirrored)) {
    groups_->data->AllReduce(*traffic_, whole);
  } else {
    groups_->data->ReduceScatter(*traffic_, whole);
  }
  if (state_.IsSharded(Role::kGradients)) {
    const Tensor reduced = state_.PartOfWhole(Role::kGradients, unit);
    const Tensor shard = state_.Shard(Role::kGradients, unit);
    traffic_->Run(write == op::Write::kSet ? Op(op::Copy{reduced, shard})
                                           : Op(op::Add{reduced, shard}));
  }
  if (ReducesEachMicroBatch(unit)) {
    traffic_->Record(*departures_[unit % ModelState::kSlots]);
    departing_[unit % ModelState::kSlots] = true;
  }
  compute_->Fail(traffic_->status());
}

// A mirrored tensor's gradients are added last. A sum of two has no order, so both stages get the
// same bits.
void Replicas::Finish() {
  traffic_->Record(*handover_);
  MakeComputeWaitFor(*handover_);
  for (int unit = 0; unit < state_.units(); ++unit) {
    for (const Parameter* parameter : state_.InWhole(unit).parameters) {
      if (parameter->mirrored)
        groups_->mirror->AllReduce(
            *compute_,
            state_.Whole(Role::kGradients, unit).Elements(parameter->offset, parameter->size()));
    }
  }
  if (state_.position().data.size <= 2) return;
  for (int unit = 0; unit < state_.units(); ++unit) TakeFirstCopies(unit);
}

// The copies of a tensor within a tensor-parallel group were each reduced over a ring of their own,
// and rings need not add in one order. So all take the first one's gradient, as its sum with zeros.
void Replicas::TakeFirstCopies(int unit) {
  const Axis tensor = state_.position().tensor;
  const auto& [parameters, segments] = state_.InShard(unit);
  for (size_t i = 0; i < parameters.size(); ++i) {
    const int copies = parameters[i]->copies;
    if (copies == 1) continue;
    const Tensor gradient =
        state_.Shard(Role::kGradients, unit).Elements(segments[i].offset, segments[i].size);
    if (tensor.index % copies != 0) compute_->Run(op::Fill{gradient, 0});
    (copies == tensor.size ? groups_->tensor : groups_->kv)->AllReduce(*compute_, gradient);
  }
}

// In either direction, a stream that waits for the other also shares its failure.
void Replicas::FollowCompute() {
  traffic_->Fail(compute_->status());
  compute_->Record(*handover_);
  traffic_->WaitFor(*handover_);
}

void Replicas::MakeComputeWaitFor(const StreamEvent& event) {
  compute_->Fail(traffic_->status());
  compute_->WaitFor(event);
}

}  // namespace lockstep
