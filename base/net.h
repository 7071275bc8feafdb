// Network addresses as users write them.
#pragma once

#include <netdb.h>

#include <memory>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"

namespace lockstep {

struct HostPort {
  std::string host;  // An IPv6 address keeps its brackets.
  int port = 0;

  // Reads HOST:PORT. An empty host means 127.0.0.1. `flag` says where the text came from, for the
  // error message.
  static absl::StatusOr<HostPort> Parse(std::string_view flag, std::string_view text);
  std::string ToString() const;
  // True if only this machine can reach the address. It resolves no name, and trusts only
  // "localhost".
  bool IsLoopback() const;
};

using SocketAddresses = std::unique_ptr<addrinfo, void (*)(addrinfo*)>;

// Returns getaddrinfo's list, or null if the name does not resolve. An IPv6 address may have its
// brackets.
SocketAddresses Resolve(const HostPort& address, const addrinfo& hints);

// Lets the process have as many sockets and files open as the system allows it to ask for.
void RaiseDescriptorLimit();

}  // namespace lockstep
