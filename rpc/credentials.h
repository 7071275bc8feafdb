// Certificates and tokens, from the files that flags name. docs/security.md describes them.
#pragma once

#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "base/net.h"
#include "rpc/credential_flags.h"

namespace lockstep {

// PEM text. Each is empty if it was not given.
struct TlsFiles {
  std::string authority, certificate, key;
};

struct ClientCredentials {
  TlsFiles tls;  // With no authority, the connection is plain.
  std::string token;

  static absl::StatusOr<ClientCredentials> Read(const ClientCredentialFlags& flags);
};

struct ServerCredentials {
  TlsFiles tls;  // With an authority, clients need a certificate from it.
  std::string worker_token, operator_token;  // Both or neither.

  // Refuses addresses beyond loopback, unless there are TLS and tokens, or --insecure.
  static absl::StatusOr<ServerCredentials> Read(const ServerCredentialFlags& flags,
                                                const std::vector<HostPort>& addresses);
};

// Its time tells nothing of where they differ.
bool SameSecret(std::string_view given, std::string_view secret);

}  // namespace lockstep
