// Connects the state machine to the clock, the streams, the record and the metrics.
#pragma once

#include <atomic>

#include "absl/status/statusor.h"
#include "base/command_line.h"
#include "coordinator/run_folder.h"
#include "proto/job.pb.h"

namespace lockstep {

struct CoordinatorOptions {
  v1::ResolvedJob job;
  RunFolder folder;
  HostPort listen;
  HostPort metrics_listen;
};

// Returns the exit code when the run ends. `signal` is the number of a signal to stop for, or 0.
absl::StatusOr<int> RunCoordinator(const CoordinatorOptions& options,
                                   const std::atomic<int>& signal);

}  // namespace lockstep
