// Where the weights of step 1 come from.
#pragma once

#include "absl/status/statusor.h"
#include "proto/job.pb.h"
#include "worker/state/state_loader.h"

namespace lockstep {

// The weights of `model.from` and of `lora.from`, or random ones in place of either.
absl::StatusOr<TensorSource> InitialWeights(const v1::ResolvedJob& job, int threads = 1);

}  // namespace lockstep
