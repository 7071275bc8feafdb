// Turns `lockstep set` and `lockstep rollback` into what the record keeps until they take effect.
// A coordinator calls this, and so does the command itself for a run that has none.
#pragma once

#include <cstdint>

#include "absl/status/statusor.h"
#include "proto/operator.pb.h"

namespace lockstep {

// Returns bad input if the run could not follow, once it has followed those that are waiting.
absl::StatusOr<v1::Intervention> ParseIntervention(const v1::CommandRequest& request,
                                                   v1::ResolvedJob job, const v1::RunState& state,
                                                   const v1::CheckpointList& checkpoints);

// A rollback replays from a checkpoint, or from the initial weights if the run began with those.
int64_t EarliestRollback(const v1::ResolvedJob& job, const v1::RunState& state,
                         const v1::CheckpointList& checkpoints);

// The head, once the rollbacks that are waiting have taken effect.
int64_t HeadAfterInterventions(const v1::RunState& state);

// Whether the interventions that are waiting give a run that has ended something to do.
bool IsRevived(const v1::RunState& state, int64_t steps);

}  // namespace lockstep
