// Certificates and tokens, from the files that flags name. docs/security.md describes them.
#pragma once

#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "base/command_line.h"
#include "base/net.h"

namespace lockstep {

// PEM text. Each is empty if it was not given.
struct TlsFiles {
  std::string authority, certificate, key;
};

struct ClientCredentials {
  TlsFiles tls;  // With no authority, the connection is plain.
  std::string token;

  static std::vector<Flag> With(std::vector<Flag> flags);  // Adds the flags that Read takes.
  static absl::StatusOr<ClientCredentials> Read(const CommandLine& line);
};

struct ServerCredentials {
  TlsFiles tls;  // With an authority, clients need a certificate from it.
  std::string worker_token, operator_token;  // Both or neither.

  static std::vector<Flag> With(std::vector<Flag> flags);
  // Refuses addresses beyond loopback, unless there are TLS and tokens, or --insecure.
  static absl::StatusOr<ServerCredentials> Read(const CommandLine& line,
                                                const std::vector<HostPort>& addresses);
};

// Its time tells nothing of where they differ.
bool SameSecret(std::string_view given, std::string_view secret);

}  // namespace lockstep
