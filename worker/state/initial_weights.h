// Where the weights of step 1 come from.
#pragma once

#include "absl/status/statusor.h"
#include "proto/job.pb.h"
#include "worker/state/state_loader.h"

namespace lockstep {

// The model folder's weights, or else random ones. A random value depends only on the seed, its
// tensor's name and its place in that tensor, so every layout starts from the same model.
absl::StatusOr<TensorSource> InitialWeights(const v1::ResolvedJob& job, int threads = 1);

}  // namespace lockstep
