// Collectives on host memory, over Gloo's TCP transport.
#pragma once

#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "worker/collectives/group.h"

namespace lockstep {

struct GlooOptions {
  std::string name;  // The same for all members, and for no other group of the generation.
  Axis axis;
  std::string address;     // Of this host, where the peers can reach it.
  absl::Duration timeout;  // Of each wait for a peer.
};

// Returns when all members are connected. Each sum is taken in rank order, in fp32, and rounded
// once, so it depends on neither timing nor the size of the tensor. The process must ignore
// SIGPIPE.
absl::StatusOr<std::unique_ptr<Group>> ConnectGlooGroup(const GlooOptions& options,
                                                        Rendezvous& rendezvous);

}  // namespace lockstep
