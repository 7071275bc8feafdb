// Telling an object store's address from a path.
#pragma once

#include <algorithm>
#include <string_view>

#include "absl/strings/ascii.h"

namespace lockstep {

inline constexpr std::string_view kS3Prefix = "s3://";

inline bool IsS3Address(std::string_view path) { return path.starts_with(kS3Prefix); }

// True for anything that starts as a URL does. Taken for a path, "gs://a" is a folder called "gs:".
inline bool HasUrlScheme(std::string_view path) {
  const size_t end = path.find("://");
  return end != std::string_view::npos && end > 0 &&
         std::ranges::all_of(path.substr(0, end), absl::ascii_isalnum);
}

}  // namespace lockstep
