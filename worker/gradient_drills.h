// The drills that spoil a gradient before it is reduced. A drill is an entry of the job's `inject`.
#pragma once

#include <vector>

#include "proto/control.pb.h"
#include "worker/state/model_state.h"

namespace lockstep {

// The drills that strike one rank in one round. An inf or a NaN belongs to a share of the step, and
// goes wherever that is computed. A glitch or a fault belongs to a device, and the order names it.
class GradientDrills {
 public:
  // `spec` and `order` must outlive the object.
  GradientDrills(const v1::JobSpec& spec, const v1::StepOrder& order, int rank);

  // Call this each time that the unit's gradients are about to be reduced.
  void Queue(const ModelState& state, int unit, bool last_micro_batch, Stream& stream) const;

 private:
  const double loss_scale_;
  std::vector<const v1::Drill*> drills_;
};

}  // namespace lockstep
