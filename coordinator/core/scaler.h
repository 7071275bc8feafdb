// The policies by which the loss scale grows and falls. docs/numerics.md has them as a table.
#pragma once

#include "proto/job.pb.h"
#include "proto/record.pb.h"

namespace lockstep {

// A Scaler has only the rules of a policy. The caller keeps the state, and stores it with each
// step.
class Scaler {
 public:
  Scaler(v1::LossScaleSpec spec, v1::Precision precision);

  v1::ScalerState Initial() const;
  v1::ScalerState AfterCleanStep(v1::ScalerState state) const;
  v1::ScalerState AfterOverflow(v1::ScalerState state) const;

  // Returns the state in which a run goes on that had the rules `before` until now.
  v1::ScalerState AfterChangeFrom(const Scaler& before, v1::ScalerState state) const;
  // Returns the state that a step had `then`, as far as today's rules allow it.
  v1::ScalerState AfterRollback(v1::ScalerState then, const v1::ScalerState& now) const;

  bool CanFall(double scale) const { return !is_static() && scale > spec_.min(); }

  // Returns whether so many steps in a row have overflowed, with no lower scale left to try, that
  // the run should halt.
  bool Diverged(const v1::ScalerState& state) const {
    return state.stuck_skips() >= spec_.halt_after();
  }

 private:
  bool is_static() const { return spec_.policy() == v1::LossScaleSpec::POLICY_STATIC; }

  v1::LossScaleSpec spec_;  // The constructor has replaced the policy `auto` with a real one.
};

}  // namespace lockstep
