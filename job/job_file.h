// The job file, with its defaults and overrides.
#pragma once

#include <algorithm>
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

// How long an error that may pass is retried. Peers wait meanwhile, so it is well within a step.
inline absl::Duration RetryPatience(const v1::FaultSpec& faults) {
  return std::min(ToDuration(faults.heartbeat_timeout()), ToDuration(faults.step_timeout()) / 4);
}

// How long one call to the checkpoints' storage may take.
inline absl::Duration StoragePatience(const v1::FaultSpec& faults) {
  return std::min(3 * ToDuration(faults.heartbeat_timeout()),
                  ToDuration(faults.step_timeout()) / 4);
}

}  // namespace lockstep
