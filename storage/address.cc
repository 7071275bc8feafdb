#include "storage/address.h"

#include <algorithm>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "base/text.h"

namespace lockstep {

bool HasUrlScheme(std::string_view path) {
  path = absl::StripLeadingAsciiWhitespace(path);
  if (absl::StartsWithIgnoreCase(path, "s3:")) return true;
  const size_t end = path.find(":/");
  return end != std::string_view::npos && end > 0 &&
         std::ranges::all_of(path.substr(0, end), absl::ascii_isalnum);
}

bool IsMeantAsUrl(std::string_view path, const std::filesystem::path& folder) {
  std::error_code ignored;
  return HasUrlScheme(path) && !std::filesystem::exists(folder / path, ignored);
}

std::optional<std::string> NormalS3Address(std::string_view written) {
  if (!absl::StartsWithIgnoreCase(written, kS3Prefix)) return std::nullopt;
  const std::vector<std::string> parts =
      absl::StrSplit(written.substr(kS3Prefix.size()), '/', absl::SkipEmpty());
  const auto is_odd = [](const std::string& part) {
    return part == "." || part == ".." || Printable(part) != part;
  };
  if (parts.empty() || std::ranges::any_of(parts, is_odd)) return std::nullopt;
  return absl::StrCat(kS3Prefix, absl::StrJoin(parts, "/"));
}

}  // namespace lockstep
