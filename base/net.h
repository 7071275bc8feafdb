// Network addresses as users write them.
#pragma once

#include <string>
#include <string_view>

#include "absl/status/statusor.h"

namespace lockstep {

struct HostPort {
  std::string host;  // An IPv6 address keeps its brackets.
  int port = 0;

  // Reads HOST:PORT. `flag` says where the text came from, for the error message.
  static absl::StatusOr<HostPort> Parse(std::string_view flag, std::string_view text);
  std::string ToString() const;
  bool IsLoopback() const;
};

}  // namespace lockstep
