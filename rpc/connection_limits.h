// What every gRPC server of Lockstep's allows its callers.
#pragma once

#include "grpcpp/server_builder.h"

namespace lockstep {

// Connections that say nothing must not take the descriptors that the record and the checkpoints
// need, nor for long the places of real callers. One with a call under way is never idle.
inline void LimitConnections(grpc::ServerBuilder& builder, int most) {
  constexpr int kHandshakeMillis = 3'000;
  constexpr int kIdleMillis = 3'000;
  builder.AddChannelArgument(GRPC_ARG_MAX_ALLOWED_INCOMING_CONNECTIONS, most);
  builder.AddChannelArgument(GRPC_ARG_SERVER_HANDSHAKE_TIMEOUT_MS, kHandshakeMillis);
  builder.AddChannelArgument(GRPC_ARG_MAX_CONNECTION_IDLE_MS, kIdleMillis);
}

}  // namespace lockstep
