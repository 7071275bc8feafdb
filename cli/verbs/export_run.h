// Chooses the checkpoint that `lockstep export` and `lockstep eval` use, and exports it.
#pragma once

#include <cstdint>
#include <filesystem>

#include "absl/status/statusor.h"
#include "checkpoint/export.h"
#include "cli/verbs/choose_checkpoint.h"

namespace lockstep {

// `from` is a run folder, or one checkpoint's own folder. This exports the newest checkpoint that
// is not damaged, replaces any model in `out`, and returns the checkpoint's step.
absl::StatusOr<int64_t> ExportModel(const std::filesystem::path& from,
                                    const std::filesystem::path& out, const ExportOptions& options,
                                    StepChoice choice = {});

}  // namespace lockstep
