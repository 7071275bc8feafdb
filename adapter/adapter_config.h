// peft's adapter_config.json.
#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "adapter/targets.h"

namespace lockstep {

// Returns what the file makes of `model`. A setting that we do not implement is refused by name,
// and dropout only adds to `notices`.
absl::StatusOr<LoraPlan> ReadAdapterConfig(const std::filesystem::path& file,
                                           const v1::ModelConfig& model,
                                           std::vector<std::string>& notices);

// Returns a file that means the plan, without the path of the base model.
std::string AdapterConfigOf(const LoraPlan& plan, const v1::ModelConfig& model);

}  // namespace lockstep
