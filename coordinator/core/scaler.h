// The loss scale's policies. docs/numerics.md has them as a table.
#pragma once

#include "proto/job.pb.h"
#include "proto/record.pb.h"

namespace lockstep {

// A policy's rules. The state is the caller's, so that it can be stored with each step.
class Scaler {
 public:
  Scaler(v1::LossScaleSpec spec, v1::Precision precision);

  v1::ScalerState Initial() const;
  v1::ScalerState AfterCleanStep(v1::ScalerState state) const;
  v1::ScalerState AfterOverflow(v1::ScalerState state) const;

  // Whether so many steps in a row have overflowed, with no lower scale left to try, that the run
  // should halt.
  bool Diverged(const v1::ScalerState& state) const {
    return state.stuck_skips() >= spec_.halt_after();
  }

 private:
  v1::LossScaleSpec spec_;  // Its policy is never `auto`.
};

}  // namespace lockstep
