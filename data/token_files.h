// Files of tokens: Megatron's, llm.c's and nanoGPT's. docs/data.md has the formats.
#pragma once

#include <filesystem>
#include <optional>

#include "absl/status/statusor.h"
#include "proto/job.pb.h"

namespace lockstep {

inline constexpr int64_t kMaskHeaderBytes = 16;

// Returns the .bin file if `path` is one, or is the .idx, .mask or .rows beside one.
std::optional<std::filesystem::path> TokenFileOf(const std::filesystem::path& path);

// Returns the mask beside a .bin file, if it has one.
std::optional<std::filesystem::path> MaskFileOf(const std::filesystem::path& bin);

// Reads a .bin file once, with its index and its mask, to count and check its tokens.
absl::StatusOr<v1::Fingerprint> InspectTokenFile(const std::filesystem::path& bin,
                                                 int32_t vocabulary);

// Returns token number `index` of an array of little-endian tokens of 2 or 4 bytes each.
uint32_t TokenAt(std::string_view bytes, int64_t index, int token_bytes);

}  // namespace lockstep
