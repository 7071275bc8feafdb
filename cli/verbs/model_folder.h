// From a checkpoint to a Hugging Face folder.
#pragma once

#include <cstdint>
#include <filesystem>
#include <string_view>

#include "absl/status/statusor.h"

namespace lockstep {

struct ExportType {
  std::string_view flag, safetensors, torch;
};
inline constexpr ExportType kExportTypes[] = {
    {"fp32", "F32", "float32"}, {"fp16", "F16", "float16"}, {"bf16", "BF16", "bfloat16"}};

struct ExportOptions {
  ExportType type = kExportTypes[0];
  int64_t file_bytes = 5'000'000'000;  // A file is larger only if one tensor is.
};

bool HoldsModel(const std::filesystem::path& folder);

// `from` is a run folder, or one checkpoint's own folder. It takes the newest whole checkpoint,
// replaces any model in `out`, and returns the step.
absl::StatusOr<int64_t> ExportModel(const std::filesystem::path& from,
                                    const std::filesystem::path& out, const ExportOptions& options);

}  // namespace lockstep
