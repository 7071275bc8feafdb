#include "coordinator/core/scaler.h"

#include <algorithm>
#include <utility>

namespace lockstep {

using Spec = v1::LossScaleSpec;

Scaler::Scaler(Spec spec, v1::Precision precision) : spec_(std::move(spec)) {
  if (spec_.policy() != Spec::POLICY_AUTO) return;
  if (precision == v1::PRECISION_FP16) {
    spec_.set_policy(Spec::POLICY_DYNAMIC);
  } else {
    spec_.set_policy(Spec::POLICY_STATIC);
    spec_.set_initial(1);
  }
}

v1::ScalerState Scaler::Initial() const {
  v1::ScalerState state;
  state.set_scale(spec_.initial());
  state.set_hysteresis(spec_.hysteresis());
  return state;
}

v1::ScalerState Scaler::AfterCleanStep(v1::ScalerState state) const {
  state.set_stuck_skips(0);
  if (is_static()) return state;

  // DeepSpeed starts to count one step after an overflow.
  const int delay = spec_.policy() == Spec::POLICY_DEEPSPEED ? 1 : 0;
  state.set_growth_tracker(state.growth_tracker() + 1);
  if (state.growth_tracker() - delay >= spec_.growth_interval()) {
    state.set_scale(std::min(state.scale() * spec_.growth_factor(), spec_.max()));
    state.set_growth_tracker(delay);
    state.set_hysteresis(spec_.hysteresis());
  }
  return state;
}

v1::ScalerState Scaler::AfterChangeFrom(const Scaler& before, v1::ScalerState state) const {
  if (spec_.SerializeAsString() == before.spec_.SerializeAsString()) return state;
  // A scale that was or is fixed says nothing of where a dynamic one stands.
  if (is_static() != before.is_static()) return Initial();
  if (is_static() && spec_.initial() != before.spec_.initial()) return Initial();
  if (!is_static()) state.set_scale(std::clamp(state.scale(), spec_.min(), spec_.max()));
  if (spec_.hysteresis() != before.spec_.hysteresis()) state.set_hysteresis(spec_.hysteresis());
  state.set_stuck_skips(0);
  return state;
}

v1::ScalerState Scaler::AfterRollback(v1::ScalerState then, const v1::ScalerState& now) const {
  then.set_scale(is_static() ? now.scale() : std::clamp(then.scale(), spec_.min(), spec_.max()));
  return then;
}

v1::ScalerState Scaler::AfterOverflow(v1::ScalerState state) const {
  const bool can_fall = CanFall(state.scale());
  state.set_stuck_skips(can_fall ? 0 : state.stuck_skips() + 1);
  state.set_growth_tracker(0);

  // Megatron and DeepSpeed count differently, but both forgive `hysteresis` - 1 overflows between
  // one growth and the next.
  const bool forgives =
      spec_.policy() == Spec::POLICY_MEGATRON || spec_.policy() == Spec::POLICY_DEEPSPEED;
  if (forgives && state.hysteresis() > 1) {
    state.set_hysteresis(state.hysteresis() - 1);
  } else if (can_fall) {
    state.set_scale(std::max(state.scale() * spec_.backoff_factor(), spec_.min()));
  }
  return state;
}

}  // namespace lockstep
