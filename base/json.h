// Parsing JSON that users supply.
#pragma once

#include <string_view>

#include "absl/status/statusor.h"
#include "nlohmann/json.hpp"

namespace lockstep {

inline constexpr int kMaxJsonDepth = 32;

// `text` must be an object. It may start with a byte order mark. Errors start with `place`.
absl::StatusOr<nlohmann::json> ParseJsonObject(std::string_view text, std::string_view place);

}  // namespace lockstep
