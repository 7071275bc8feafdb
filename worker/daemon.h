// One rank, from joining a run to its end.
#pragma once

#include <atomic>
#include <string>

#include "absl/time/time.h"
#include "base/net.h"
#include "proto/control.pb.h"
#include "rpc/credentials.h"

namespace lockstep {

struct WorkerOptions {
  HostPort coordinator;
  ClientCredentials credentials;
  absl::Duration connect_timeout;
  std::string address;  // For peers. Empty: that of the interface that leads to the coordinator.
};

// `signals` counts the signals to stop for.
v1::Finish RunWorker(const WorkerOptions& options, const std::atomic<int>& signals);

}  // namespace lockstep
