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

  // Returns whether so many steps in a row have overflowed, with no lower scale left to try, that
  // the run should halt.
  bool Diverged(const v1::ScalerState& state) const {
    return state.stuck_skips() >= spec_.halt_after();
  }

 private:
  v1::LossScaleSpec spec_;  // The constructor has replaced the policy `auto` with a real one.
};

}  // namespace lockstep
