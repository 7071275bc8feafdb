// Makes all the certificates and tokens that a run needs. docs/security.md describes them.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "absl/status/statusor.h"

namespace lockstep {

// Returns the contents of seven files, by their keys in the chart's Secret: ca.crt, server.crt,
// server.key, client.crt, client.key, worker-token and operator-token.
//
// The authority is new, and its key is thrown away, so it can vouch for nothing else. The server's
// certificate names `hosts`, which are DNS names or IP addresses, and also localhost, 127.0.0.1 and
// ::1. Every certificate is valid from yesterday, for hosts whose clocks are behind, and lasts ten
// years.
absl::StatusOr<std::map<std::string, std::string>> NewCredentials(
    const std::vector<std::string>& hosts);

}  // namespace lockstep
