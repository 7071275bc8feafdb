#include "base/net.h"

#include <arpa/inet.h>
#include <sys/resource.h>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "base/error.h"

namespace lockstep {

absl::StatusOr<HostPort> HostPort::Parse(std::string_view flag, std::string_view text) {
  const size_t colon = text.rfind(':');
  HostPort address = {std::string(text.substr(0, colon))};
  if (colon == std::string_view::npos || !absl::SimpleAtoi(text.substr(colon + 1), &address.port) ||
      address.port < 0 || address.port > 65535) {
    return BadInput(flag, " is \"", text, "\". Write HOST:PORT, such as 127.0.0.1:7070.");
  }
  if (address.host.empty()) address.host = "127.0.0.1";
  return address;
}

std::string HostPort::ToString() const { return absl::StrCat(host, ":", port); }

bool HostPort::IsLoopback() const {
  in_addr address = {};
  if (inet_pton(AF_INET, host.c_str(), &address) == 1) return ntohl(address.s_addr) >> 24 == 127;
  return host == "localhost" || host == "[::1]";
}

SocketAddresses Resolve(const HostPort& address, const addrinfo& hints) {
  const std::string host(absl::StripSuffix(absl::StripPrefix(address.host, "["), "]"));
  addrinfo* found = nullptr;
  const int error = getaddrinfo(host.c_str(), absl::StrCat(address.port).c_str(), &hints, &found);
  return {error == 0 ? found : nullptr, freeaddrinfo};
}

void RaiseDescriptorLimit() {
  rlimit limit = {};
  if (getrlimit(RLIMIT_NOFILE, &limit) != 0) return;
  limit.rlim_cur = limit.rlim_max;
  setrlimit(RLIMIT_NOFILE, &limit);
}

}  // namespace lockstep
