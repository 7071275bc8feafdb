// A Hugging Face config.json.
#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "proto/job.pb.h"

namespace lockstep {

// Missing keys get transformers' defaults. A setting that changes the model's function and that we
// do not implement is refused by name; dropout only adds to `notices`.
absl::StatusOr<v1::ModelConfig> ReadModelConfig(const std::filesystem::path& file,
                                                std::vector<std::string>& notices);

}  // namespace lockstep
