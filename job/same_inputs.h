// Checks that a resumed job has the input files that its run began with. They may have moved.
#pragma once

#include "absl/status/status.h"
#include "proto/job.pb.h"

namespace lockstep {

// The tokenizer, the data for training, and the weights.
absl::Status RequireSameInputs(const v1::ResolvedJob& before, const v1::ResolvedJob& now);

absl::Status RequireSameWeights(const v1::ResolvedJob& before, const v1::ResolvedJob& now);

}  // namespace lockstep
