// The ranges of the job file's values, and the rules between them.
#pragma once

#include "absl/status/status.h"
#include "job/yaml_reader.h"
#include "proto/job.pb.h"

namespace lockstep {

// Returns the first rule that `spec` breaks.
absl::Status CheckJobRules(const v1::JobSpec& spec, const Places& places);

}  // namespace lockstep
