// Fetches a model that a job names by its name on the Hugging Face hub.
#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "absl/status/status.h"

namespace lockstep {

// If `model.from` is no path on this host and may be such a name, downloads the model and appends
// the setting that uses it to `overrides`. A link in `cache` keeps a run at the revision that it
// began with.
absl::Status FetchHubModel(const std::filesystem::path& job_file,
                           const std::filesystem::path& cache, std::vector<std::string>& overrides);

}  // namespace lockstep
