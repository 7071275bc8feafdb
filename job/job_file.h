// The job file, with its defaults and overrides.
#pragma once

#include <filesystem>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "job/job_spec.h"
#include "job/yaml_reader.h"
#include "proto/job.pb.h"

namespace lockstep {

struct JobFile {
  v1::JobSpec spec;  // Paths are as they were written.
  Places places;
  std::filesystem::path folder;  // Absolute. Relative paths start here.
};

// Applies the file and then each "key.path=value" to the defaults, and checks all that can be
// checked without the model and the data.
absl::StatusOr<JobFile> LoadJobFile(const std::filesystem::path& path,
                                    std::span<const std::string> overrides);

// These return the items of data.train and of data.validation, in whichever form they were written.
std::vector<v1::DataEntry> TrainEntries(const v1::DataSpec& data);
std::vector<v1::DataEntry> ValidationEntries(const v1::DataSpec& data);

}  // namespace lockstep
