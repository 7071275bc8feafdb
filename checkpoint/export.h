// Writes a checkpoint's master weights as a Hugging Face model folder, or as an adapter's.
#pragma once

#include <cstdint>
#include <filesystem>
#include <string_view>

#include "absl/status/statusor.h"
#include "proto/record.pb.h"
#include "storage/storage.h"

namespace lockstep {

// One element type, by its name in --dtype, in a safetensors header and in config.json.
struct ExportType {
  std::string_view flag, safetensors, torch;
};
inline constexpr ExportType kExportTypes[] = {
    {"fp32", "F32", "float32"}, {"fp16", "F16", "float16"}, {"bf16", "BF16", "bfloat16"}};

struct ExportOptions {
  ExportType type = kExportTypes[0];
  int64_t file_bytes = 5'000'000'000;  // A file is larger only if one tensor is.
  std::filesystem::path run = {};      // The run folder, if it is known. It keeps the tokenizer.
  bool adapter = false;  // Writes the run's adapter alone, rather than merging it into the model.
};

// Says whether a local folder has a config.json, or weights under the names that an export uses.
absl::StatusOr<bool> HoldsModel(const std::filesystem::path& folder);

absl::StatusOr<bool> HoldsAdapter(const std::filesystem::path& folder);

// Exports the checkpoint in `folder` of `storage` to the local folder `out`, and replaces any model
// or adapter there. It checks every shard against `manifest` before it writes anything.
absl::Status ExportCheckpoint(Storage& storage, const std::filesystem::path& folder,
                              const v1::Manifest& manifest, const std::filesystem::path& out,
                              const ExportOptions& options);

}  // namespace lockstep
