// Telling an object store's address from a path.
#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <string_view>

namespace lockstep {

inline constexpr std::string_view kS3Prefix = "s3://";
inline constexpr std::string_view kHowToWriteS3 =
    "Write s3://BUCKET/PREFIX, with no . or .. and no control characters.";

inline bool IsS3Address(std::string_view path) { return path.starts_with(kS3Prefix); }

// True for anything that starts as a URL does, or as a mistyped S3 address. Taken for a path,
// "gs://a" is a folder called "gs:".
bool HasUrlScheme(std::string_view path);

// The same, unless `folder` really has a file or folder of that name.
bool IsMeantAsUrl(std::string_view path, const std::filesystem::path& folder = {});

// Returns the address with its scheme in lower case, and no empty parts. Returns nothing if
// `written` is not a well-formed S3 address.
std::optional<std::string> NormalS3Address(std::string_view written);

}  // namespace lockstep
