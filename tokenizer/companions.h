// What an export takes along besides the weights: the tokenizer, its templates and the settings for
// generation.
#pragma once

#include <filesystem>

#include "absl/status/status.h"
#include "base/json.h"
#include "proto/job.pb.h"

namespace lockstep {

// Copies those files into the run folder, unless it has them. `parent` is the folder of the run
// that this one is forked from, or empty.
absl::Status KeepCompanions(const v1::ResolvedJob& job, const std::filesystem::path& run,
                            const std::filesystem::path& parent = {});

// Copies those files to `out` as they were when the run began. `run` is the run folder, or empty.
// If `replace` is set, such a file that only `out` has is an earlier model's, and is removed.
absl::Status CopyCompanions(const v1::ResolvedJob& job, const std::filesystem::path& run,
                            const std::filesystem::path& out, bool replace);

// Puts the end tokens that the job was trained on first in a configuration's `eos_token_id`.
void StopAtTrainedEnd(const v1::ResolvedJob& job, nlohmann::json& config);

}  // namespace lockstep
