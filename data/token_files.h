// Files of tokens: Megatron's, llm.c's and nanoGPT's. docs/data.md has the formats.
#pragma once

#include <filesystem>
#include <optional>

#include "absl/status/statusor.h"
#include "proto/job.pb.h"

namespace lockstep {

inline constexpr int64_t kMaskHeaderBytes = 16;

// How a job's data files are to be read.
struct Reading {
  int32_t vocabulary = 0;
  v1::TokenType token_type = v1::TOKEN_TYPE_AUTO;  // Of a .bin with no index and no header.
  bool any_text = false;  // Text is read as bytes even if it looks like rows.
};

// Returns the .bin file if `path` is one, or is the .idx, .mask, .rows or .meta beside one.
std::optional<std::filesystem::path> TokenFileOf(const std::filesystem::path& path);

// Returns the mask beside a .bin file, if it has one.
std::optional<std::filesystem::path> MaskFileOf(const std::filesystem::path& bin);

// Reads a .bin file once, with its index and its mask, to count and check its tokens.
absl::StatusOr<v1::Fingerprint> InspectTokenFile(const std::filesystem::path& bin,
                                                 const Reading& reading);

// Returns token number `index` of an array of little-endian tokens of 2, 4 or 8 bytes each.
uint64_t TokenAt(std::string_view bytes, int64_t index, int token_bytes);

}  // namespace lockstep
