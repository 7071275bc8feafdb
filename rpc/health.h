// gRPC's health service, on a plain port of its own, since the kubelet's probes have no TLS.
#pragma once

#include <memory>

#include "absl/status/statusor.h"
#include "base/command_line.h"

namespace lockstep {

// It serves nothing else there.
class Health {
 public:
  static constexpr Flag kFlag = {"health-listen", "HOST:PORT", "for gRPC health probes (none)"};

  // Null if the flag is not given.
  static absl::StatusOr<std::unique_ptr<Health>> Serve(const CommandLine& line);
  virtual ~Health() = default;

  // After the first call, a minute without another shows as NOT_SERVING.
  virtual void Pulse() = 0;
};

}  // namespace lockstep
