// Runs prepare/prepare.py, for `lockstep prepare` and for a job that names text.
#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "absl/status/statusor.h"

namespace lockstep {

// Its progress and its errors go to stderr. Returns its exit code.
absl::StatusOr<int> Tokenize(const std::filesystem::path& model, const std::string& prefix,
                             const std::vector<std::string>& inputs);

// If the job's model has a tokenizer, makes datasets of its text files in `cache`, unless they are
// there, and adds the overrides that name them. Returns the tokenizer's exit code.
absl::StatusOr<int> TokenizeForJob(const std::filesystem::path& job_file,
                                   const std::filesystem::path& cache,
                                   std::vector<std::string>& overrides);

}  // namespace lockstep
