// The status that operators see, as `lockstep status` prints it.
#pragma once

#include <string>

#include "absl/time/time.h"
#include "coordinator/core/generation_state.h"
#include "coordinator/core/membership.h"
#include "coordinator/core/phase.h"
#include "proto/operator.pb.h"

namespace lockstep {

// Returns as much of the status as the record alone can tell. A run that has not ended shows as
// STATE_NOT_RUNNING, which a live coordinator then corrects.
v1::RunStatus StoredStatus(const std::string& run_id, const v1::JobSpec& spec,
                           const v1::RunState& state);

// Adds one entry for each holder. `now` is on the scale of RunClock::now().
void AddRankStatuses(const Membership& members, const GenerationState& generation, RunPhase phase,
                     absl::Time now, v1::RunStatus& status);

}  // namespace lockstep
