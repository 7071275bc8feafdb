// Connects the state machine to the clock, the streams, the record and the metrics.
#pragma once

#include <atomic>

#include "absl/status/statusor.h"
#include "base/net.h"
#include "coordinator/record/run_folder.h"
#include "proto/job.pb.h"
#include "rpc/credentials.h"
#include "rpc/health.h"

namespace lockstep {

struct CoordinatorOptions {
  v1::ResolvedJob job;
  RunFolder folder;
  HostPort listen;
  HostPort metrics_listen;
  ServerCredentials credentials;
  Health* health = nullptr;
  absl::Duration linger;
  absl::Duration lock_timeout;
  bool adopt_checkpoint = false;
  bool new_workers = false;
};

// Returns the exit code when the run ends or has drained. `signal` counts the signals to stop for.
absl::StatusOr<int> RunCoordinator(const CoordinatorOptions& options,
                                   const std::atomic<int>& signal);

}  // namespace lockstep
