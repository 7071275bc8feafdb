// Opens a run folder, and decides whether the coordinator begins a run, resumes one or must refuse.
#pragma once

#include "absl/status/statusor.h"
#include "coordinator/core/run.h"
#include "coordinator/record/record.h"
#include "storage/file.h"

namespace lockstep {

struct OpenedRun {
  Descriptor lock;  // Closing it releases the folder, so the lock never outlives the process.
  Record record;
  Run::Setup setup;  // The caller adds `tensor_names`, `read_step`, `new_workers` and `linger`.
};

// Locks the folder, and begins a run in it or resumes the one that is there. With `adopt`, a run
// that has checkpoints but no record goes on from the newest whole one. A refusal changes nothing.
absl::StatusOr<OpenedRun> OpenRun(const RunFolder& folder, const v1::ResolvedJob& job, bool adopt,
                                  absl::Duration lock_timeout);

}  // namespace lockstep
