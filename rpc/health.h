// gRPC's health service, on a plain port of its own, since the kubelet's probes have no TLS.
#pragma once

#include <memory>
#include <string>

#include "absl/status/statusor.h"

namespace lockstep {

// It serves nothing else there.
class Health {
 public:
  // `listen` is the value of --health-listen. Returns null if it is empty.
  static absl::StatusOr<std::unique_ptr<Health>> Serve(const std::string& listen);
  virtual ~Health() = default;

  // After the first call, a minute without another shows as NOT_SERVING.
  virtual void Pulse() = 0;
};

}  // namespace lockstep
