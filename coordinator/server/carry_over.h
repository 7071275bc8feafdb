// What a run makes of the job that it is started with again.
#pragma once

#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "coordinator/record/record.h"

namespace lockstep {

// Whether the run is a fork that has yet to take a step of its own.
bool IsNewFork(const Record::Header& stored);

// Adds to `job` what the run has added to its stored one, and fits `stored.state` to `job`. Returns
// a line for each key that changes, or why the run cannot follow. Before the first step any key may
// change, so that a job that the workers refused can be mended.
absl::StatusOr<std::vector<std::string>> CarryOver(Record::Header& stored, v1::ResolvedJob& job);

// The same for a run that has no record, and goes on from this checkpoint.
absl::StatusOr<std::vector<std::string>> CarryOver(v1::Manifest& manifest, v1::ResolvedJob& job);

// Whether a run that has diverged is to go on: after a rollback, or for more steps if it had taken
// all of its own.
bool RevivesDiverged(const Record::Header& stored, const v1::ResolvedJob& job);

}  // namespace lockstep
