// How workers and operators connect to a coordinator. It includes gRPC, so few files should use it.
#pragma once

#include <memory>

#include "absl/log/globals.h"
#include "absl/strings/match.h"
#include "base/error.h"
#include "base/net.h"
#include "grpcpp/grpcpp.h"
#include "rpc/credentials.h"

namespace lockstep {

// Returns a gRPC channel, which connects on first use. Each channel resolves the name afresh and
// has a connection of its own, so a new channel finds a coordinator that has moved.
inline std::shared_ptr<grpc::Channel> Dial(const HostPort& coordinator, const TlsFiles& tls) {
  constexpr int kMaxMessageBytes = 1 << 30;  // An assignment lists every data file.
  // At its default level, gRPC logs every failed handshake.
  absl::SetMinLogLevel(absl::LogSeverityAtLeast::kWarning);
  grpc::ChannelArguments arguments;
  // Hosts often set https_proxy to reach the internet, but that proxy cannot reach the coordinator.
  arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
  arguments.SetInt(GRPC_ARG_USE_LOCAL_SUBCHANNEL_POOL, 1);
  arguments.SetInt(GRPC_ARG_INITIAL_RECONNECT_BACKOFF_MS, 100);
  arguments.SetInt(GRPC_ARG_MAX_RECONNECT_BACKOFF_MS, 500);
  arguments.SetInt(GRPC_ARG_DNS_MIN_TIME_BETWEEN_RESOLUTIONS_MS, 1000);
  arguments.SetMaxReceiveMessageSize(kMaxMessageBytes);
  return grpc::CreateCustomChannel(
      "dns:///" + coordinator.ToString(),
      tls.authority.empty() ? grpc::InsecureChannelCredentials()
                            : grpc::SslCredentials({tls.authority, tls.key, tls.certificate}),
      arguments);
}

// Makes the call carry `token`, if there is one.
inline void AddToken(const std::string& token, grpc::ClientContext& context) {
  if (!token.empty()) context.AddMetadata("authorization", "Bearer " + token);
}

// Turns the status of a failed call into advice for the user. The result has ErrorClass::kJob if
// trying again cannot help, and otherwise ErrorClass::kPassing. gRPC gives every failure to connect
// the same code, so only its text can tell them apart.
inline absl::Status WhyCallFailed(const grpc::Status& status, const HostPort& coordinator) {
  const std::string& text = status.error_message();
  const std::string who = "the coordinator at " + coordinator.ToString();
  if (status.error_code() == grpc::INVALID_ARGUMENT) return BadInput(text);
  if (status.error_code() == grpc::UNAUTHENTICATED ||
      status.error_code() == grpc::PERMISSION_DENIED)
    return BadInput(who, " refused the call: ", text, ". Check --token-file.");
  if (absl::StrContains(text, "certificate verify failed") ||
      absl::StrContains(text, "Hostname Verification"))
    return BadInput(who,
                    " has a certificate that --tls-ca does not vouch for under that name: ", text);
  if (absl::StrContains(text, "Connection refused")) return PassingError("nothing listens there");
  // A server that dislikes a client's certificate, or its lack of TLS, only closes the connection.
  const bool closed = absl::StrContainsIgnoreCase(text, "closed") ||
                      absl::StrContains(text, "reset") || absl::StrContains(text, "SSL") ||
                      absl::StrContains(text, "Broken pipe");
  return PassingError(text, closed ? ". Check --tls-ca, --tls-cert and --tls-key" : "");
}

}  // namespace lockstep
