#include "worker/parallel/replicas.h"

#include <algorithm>
#include <utility>

#include "absl/memory/memory.h"
#include "base/status_macros.h"

namespace lockstep {

absl::StatusOr<std::unique_ptr<Replicas>> Replicas::Open(const ModelState& state,
                                                         const Groups& groups, Device& device,
                                                         Stream& compute) {
  auto replicas = absl::WrapUnique(new Replicas(state, groups, compute));
  ASSIGN_OR_RETURN(replicas->traffic_, device.NewSideStream());
  ASSIGN_OR_RETURN(replicas->handover_, device.NewEvent());
  replicas->arrivals_.resize(state.units());
  for (std::unique_ptr<StreamEvent>& event : replicas->arrivals_) {
    ASSIGN_OR_RETURN(event, device.NewEvent());
  }
  for (std::unique_ptr<StreamEvent>& event : replicas->departures_) {
    ASSIGN_OR_RETURN(event, device.NewEvent());
  }
  return replicas;
}

void Replicas::BeginStep() { gathered_.assign(gathered_.size(), false); }

void Replicas::ZeroGradientsOnce() {
  if (std::exchange(gradients_zeroed_, true)) return;
  for (int unit = 0; unit < state_.units(); ++unit) {
    const Tensor gradients = state_.Whole(Role::kGradients, unit);
    if (gradients.size() > 0) compute_.Run(op::Fill{gradients, 0});
  }
}

void Replicas::FetchWeights(int unit, int next) {
  if (state_.position().zero == 0) return;
  Gather(unit);
  MakeComputeWaitFor(*arrivals_[unit]);
  if (next >= 0 && next < state_.units()) Gather(next);
}

void Replicas::Gather(int unit) {
  if (gathered_[unit]) return;
  // The compute stream must have updated the shard, and have finished with what the buffer holds.
  MakeTrafficWaitForCompute();
  if (state_.UsesSharedBuffer(Role::kWeights, unit)) {
    constexpr int kBuffers = ModelState::kSharedBuffers;
    for (int other = unit % kBuffers; other < state_.units(); other += kBuffers) {
      if (state_.UsesSharedBuffer(Role::kWeights, other)) gathered_[other] = false;
    }
  }
  GatherRole(Role::kWeights, unit);
  if (state_.IsSharded(Role::kFrozenWeights)) GatherRole(Role::kFrozenWeights, unit);
  traffic_->Record(*arrivals_[unit]);
  gathered_[unit] = true;
}

void Replicas::GatherRole(Role role, int unit) {
  if (state_.GroupOf(role, unit).size == 0) return;
  if (state_.IsSharded(role))
    traffic_->Run(op::Copy{state_.Shard(role, unit), state_.PartOfWhole(role, unit)});
  groups_.shards->AllGather(*traffic_, state_.Whole(role, unit));
}

void Replicas::BeforeBackward(int unit) {
  if (!ReducesEachMicroBatch(unit)) return;
  const int buffer = unit % ModelState::kSharedBuffers;
  if (std::exchange(departing_[buffer], false)) MakeComputeWaitFor(*departures_[buffer]);
}

void Replicas::Reduce(int unit, op::Write write, bool last) {
  SumWithinTensorGroup(unit);
  if (state_.position().data.size > 1 && state_.table()[unit].trained.size > 0)
    SumOverReplicas(unit, write, last);
}

void Replicas::SumWithinTensorGroup(int unit) {
  for (const Parameter& parameter : state_.table()[unit].trained.parameters) {
    if (parameter.reduction == ReductionGroup::kKvHead)
      groups_.kv->AllReduce(compute_, GradientOf(parameter, unit));
    if (parameter.reduction == ReductionGroup::kTensorGroup)
      groups_.tensor->AllReduce(compute_, GradientOf(parameter, unit));
  }
}

void Replicas::SumOverReplicas(int unit, op::Write write, bool last) {
  MakeTrafficWaitForCompute();
  const Tensor whole = state_.Whole(Role::kGradients, unit);
  // The two stages cut a mirrored tensor into shards at different places, so each needs all of it.
  const bool mirrored =
      std::ranges::any_of(state_.table()[unit].trained.parameters, &Parameter::mirrored);
  if (mirrored) {
    groups_.shards->AllReduce(*traffic_, whole);
  } else {
    groups_.shards->ReduceScatter(*traffic_, whole);
  }
  if (state_.IsSharded(Role::kGradients)) {
    const Tensor reduced = state_.PartOfWhole(Role::kGradients, unit);
    const Tensor shard = state_.Shard(Role::kGradients, unit);
    traffic_->Run(write == op::Write::kSet ? Op(op::Copy{reduced, shard})
                                           : Op(op::Add{reduced, shard}));
  }
  if (ReducesEachMicroBatch(unit)) {
    const int buffer = unit % ModelState::kSharedBuffers;
    traffic_->Record(*departures_[buffer]);
    departing_[buffer] = true;
  }
  if (last)
    groups_.copies->AllReduce(*traffic_, mirrored ? whole : state_.Shard(Role::kGradients, unit));
  compute_.Fail(traffic_->status());
}

bool Replicas::ChangesGradients() const {
  if (state_.position().data.size > 1) return true;
  for (const UnitLayout& unit : state_.table()) {
    for (const Parameter& parameter : unit.trained.parameters) {
      if (parameter.mirrored || parameter.reduction != ReductionGroup::kNone) return true;
    }
  }
  return false;
}

// A mirrored tensor's two gradients are added last. A sum of two terms has no order, so both stages
// get the same bits.
void Replicas::Finish() {
  MakeComputeWaitForTraffic();
  for (int unit = 0; unit < state_.units(); ++unit) {
    for (const Parameter& parameter : state_.table()[unit].trained.parameters) {
      if (parameter.mirrored) groups_.mirror->AllReduce(compute_, GradientOf(parameter, unit));
    }
  }
  if (state_.position().data.size <= 2) return;
  for (int unit = 0; unit < state_.units(); ++unit) TakeFirstCopies(unit);
}

// Tensor-parallel ranks that hold copies of a tensor each summed its gradient in a data-parallel
// group of their own. With three replicas or more, NCCL's rings may add in different orders, and
// the copies would drift apart. So all take the first rank's gradient, as its sum with zeros.
void Replicas::TakeFirstCopies(int unit) {
  const Axis tensor = state_.position().tensor;
  const auto& [parameters, segments] = state_.InShard(Role::kGradients, unit);
  for (size_t i = 0; i < parameters.size(); ++i) {
    const int copies = parameters[i]->copies;
    if (copies == 1) continue;
    const Tensor gradient =
        state_.Shard(Role::kGradients, unit).Elements(segments[i].offset, segments[i].size);
    if (tensor.index % copies != 0) compute_.Run(op::Fill{gradient, 0});
    (copies == tensor.size ? groups_.tensor : groups_.kv)->AllReduce(compute_, gradient);
  }
}

void Replicas::TransferState(Direction direction, int peer) {
  // Each piece counts as a collective, so heartbeats show that a long transfer is moving.
  constexpr int64_t kPieceElements = 1 << 23;
  MakeTrafficWaitForCompute();
  for (const Tensor& shard : state_.Essentials()) {
    for (int64_t first = 0; first < shard.size(); first += kPieceElements) {
      const Group::Transfer piece[] = {
          {peer, shard.Elements(first, std::min(kPieceElements, shard.size() - first))}};
      if (direction == Direction::kSend) {
        groups_.copies->SendReceive(*traffic_, /*sends=*/piece, /*receives=*/{});
      } else {
        groups_.copies->SendReceive(*traffic_, /*sends=*/{}, /*receives=*/piece);
      }
    }
  }
  MakeComputeWaitForTraffic();
}

Tensor Replicas::GradientOf(const Parameter& parameter, int unit) const {
  return state_.Whole(Role::kGradients, unit).Elements(parameter.offset, parameter.size());
}

void Replicas::MakeTrafficWaitForCompute() {
  traffic_->Fail(compute_.status());
  compute_.Record(*handover_);
  traffic_->WaitFor(*handover_);
}

void Replicas::MakeComputeWaitForTraffic() {
  traffic_->Record(*handover_);
  MakeComputeWaitFor(*handover_);
}

void Replicas::MakeComputeWaitFor(const StreamEvent& event) {
  compute_.Fail(traffic_->status());
  compute_.WaitFor(event);
}

}  // namespace lockstep
