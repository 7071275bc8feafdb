// One rank, from joining a run to its end.
#pragma once

#include <string>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "base/command_line.h"
#include "proto/control.pb.h"

namespace lockstep {

struct WorkerOptions {
  HostPort coordinator;
  absl::Duration connect_timeout;
  std::string address;  // For peers. Empty: that of the interface that leads to the coordinator.
};

absl::StatusOr<v1::Finish> RunWorker(const WorkerOptions& options);

}  // namespace lockstep
