// The file in which a running coordinator says where it listens.
#pragma once

#include <optional>
#include <string>

#include "absl/status/status.h"
#include "coordinator/record/run_folder.h"

namespace lockstep {

struct Endpoints {
  int pid = 0;
  std::string listen;
  std::string metrics_listen;
};

absl::Status WriteEndpoints(const RunFolder& folder, const Endpoints& endpoints);

// Returns nothing if there is no such file. One that is there may be a killed coordinator's.
std::optional<Endpoints> ReadEndpoints(const RunFolder& folder);

}  // namespace lockstep
