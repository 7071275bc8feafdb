// Runs the Python module lockstep.prepare, for `lockstep prepare` and for a job that names text.
#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "absl/status/statusor.h"

namespace lockstep {

// Writes the dataset `prefix` from the files `inputs`, with the tokenizer in the folder `model`.
// Returns the module's exit code. The module writes its own progress and errors to stderr.
absl::StatusOr<int> Tokenize(const std::filesystem::path& model, const std::string& prefix,
                             const std::vector<std::string>& inputs);

// Turns the job's text, rows and token shards into datasets in `cache`, as far as it needs that,
// and appends to `overrides` the settings that use them. A dataset that is already there is reused.
// Returns the module's exit code, or 0 if it did not have to run.
absl::StatusOr<int> TokenizeForJob(const std::filesystem::path& job_file,
                                   const std::filesystem::path& cache,
                                   std::vector<std::string>& overrides);

}  // namespace lockstep
