// Connects a rank to its peers along each axis of the layout.
#pragma once

#include <string>

#include "absl/status/statusor.h"
#include "base/net.h"
#include "worker/backend.h"
#include "worker/collectives/group.h"

namespace lockstep {

// Returns once all of the rank's groups are connected, over the transport that suits the backend.
// `address` is where peers reach this host.
absl::StatusOr<Groups> ConnectGroups(const Backend& backend, int rank, const std::string& address,
                                     Rendezvous& rendezvous);

// Returns the address of this host's interface that leads to `peer`.
absl::StatusOr<std::string> AddressTowards(const HostPort& peer);

}  // namespace lockstep
