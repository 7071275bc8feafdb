// Channels that are calls of the Coordinator.Work RPC. This header needs none of gRPC's.
#pragma once

#include <memory>

#include "base/net.h"
#include "rpc/credentials.h"
#include "worker/link/channel.h"

namespace lockstep {

std::unique_ptr<Dialer> NewGrpcDialer(HostPort coordinator, ClientCredentialFlags files);

}  // namespace lockstep
