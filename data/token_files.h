// Files of tokens: Megatron's, llm.c's and nanoGPT's. docs/data.md has the formats.
#pragma once

#include <filesystem>
#include <optional>

#include "absl/status/statusor.h"
#include "proto/job.pb.h"

namespace lockstep {

inline constexpr int64_t kMaskHeaderBytes = 16;

// If `path` is a .bin file, or the .idx or .mask beside one: that .bin file.
std::optional<std::filesystem::path> TokenFileOf(const std::filesystem::path& path);

// Reads it once, with its index and its mask, to count and check its tokens.
absl::StatusOr<v1::Fingerprint> InspectTokenFile(const std::filesystem::path& bin,
                                                 int32_t vocabulary);

// Token number `index` of little-endian ones of 2 or 4 bytes.
uint32_t TokenAt(std::string_view bytes, int64_t index, int token_bytes);

}  // namespace lockstep
