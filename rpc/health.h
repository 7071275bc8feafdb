// gRPC's health service. It has a port of its own with no TLS, since Kubernetes' probes have none.
#pragma once

#include <memory>
#include <string>

#include "absl/status/statusor.h"

namespace lockstep {

// A server that answers health checks and nothing else, until it is destroyed.
class Health {
 public:
  // `listen` is the value of --health-listen. Returns null if it is empty.
  static absl::StatusOr<std::unique_ptr<Health>> Serve(const std::string& listen);
  virtual ~Health() = default;

  // Says that the program's main loop is running. After the first call, a minute without another
  // makes the server answer NOT_SERVING. Any thread may call it.
  virtual void Pulse() = 0;
};

}  // namespace lockstep
