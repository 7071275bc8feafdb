// The job file, with its defaults and overrides.
#pragma once

#include <filesystem>
#include <span>
#include <string>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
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

// Returns the defaults alone. The keys that have no default are empty.
v1::JobSpec DefaultJobSpec();

inline bool IsDeterministic(const v1::JobSpec& spec) {
  return !spec.has_deterministic() || spec.deterministic();
}

inline absl::Duration ToDuration(const google::protobuf::Duration& duration) {
  return absl::Seconds(duration.seconds()) + absl::Nanoseconds(duration.nanos());
}

}  // namespace lockstep
