// Collectives on host memory, over Gloo's TCP transport.
#pragma once

#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "worker/collectives/group.h"

namespace lockstep {

struct GlooOptions {
  std::string name;  // All members give the same name, which no other group of the generation has.
  Axis axis;
  std::string address;     // The address at which the peers can reach this host.
  absl::Duration timeout;  // How long each wait for a peer may take.
};

// Blocks until all members are connected, or the generation ends. Each sum is taken in rank order,
// in fp32, and rounded once, so it depends on neither timing nor the size of the tensor. The
// process must ignore SIGPIPE.
absl::StatusOr<std::unique_ptr<Group>> ConnectGlooGroup(const GlooOptions& options,
                                                        Rendezvous& rendezvous);

}  // namespace lockstep
