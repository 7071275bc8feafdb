// The drills that do not recur when their step is computed again. Only the coordinator can know
// what has happened before, so it names them in each order.
#pragma once

#include "coordinator/core/membership.h"
#include "proto/record.pb.h"

namespace lockstep {

// Adds the `glitch` and `faulty` drills that strike in this round. A `faulty` drill whose step has
// come is first bound to the process that holds its rank.
void AddDrills(const v1::JobSpec& spec, const Membership& members, v1::DrillState& state,
               v1::StepOrder& order);

// Carries out a `kick` of the decision's step, unless that has been decided before.
void Kick(const v1::JobSpec& spec, v1::DrillState& state, v1::Decision& decision);

}  // namespace lockstep
