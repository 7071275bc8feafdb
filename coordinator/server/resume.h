// What a coordinator finds in its run folder, and what it makes of that.
#pragma once

#include "absl/status/statusor.h"
#include "coordinator/core/run.h"
#include "coordinator/record/record.h"
#include "storage/file.h"

namespace lockstep {

struct OpenedRun {
  Descriptor lock;  // It lasts as long as the descriptor, and so never outlives the process.
  Record record;
  Run::Setup setup;  // All but `read_step` and `new_workers`.
};

// Locks the folder, and begins a run in it or resumes the one that is there. With `adopt`, a run
// that has checkpoints but no record goes on from the newest whole one. A refusal changes nothing.
absl::StatusOr<OpenedRun> OpenRun(const RunFolder& folder, const v1::ResolvedJob& job, bool adopt,
                                  absl::Duration lock_timeout);

}  // namespace lockstep
