#include "coordinator/record/endpoints.h"

#include "base/json.h"
#include "storage/file.h"

namespace lockstep {

absl::Status WriteEndpoints(const RunFolder& folder, const Endpoints& endpoints) {
  const nlohmann::json json = {{"pid", endpoints.pid},
                               {"listen", endpoints.listen},
                               {"metrics_listen", endpoints.metrics_listen}};
  return WriteFileAtomically(folder.endpoints(), json.dump() + "\n");
}

std::optional<Endpoints> ReadEndpoints(const RunFolder& folder) {
  constexpr int64_t kMostBytes = 1 << 16;
  nlohmann::json json = ParseJsonObject(ReadFile(folder.endpoints(), kMostBytes).value_or(""), "")
                            .value_or(nlohmann::json::object());
  if (!json["listen"].is_string()) return std::nullopt;
  Endpoints endpoints = {.listen = json["listen"]};
  if (json["pid"].is_number_integer()) endpoints.pid = json["pid"];
  if (json["metrics_listen"].is_string()) endpoints.metrics_listen = json["metrics_listen"];
  return endpoints;
}

}  // namespace lockstep
