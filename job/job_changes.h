// What may change in a job when its run is resumed.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "proto/control.pb.h"
#include "proto/job.pb.h"

namespace lockstep {

// Returns a line for each changed key, such as "steps changed from 100 to 200". A change that
// cannot take effect after `last_step` is bad input, and so are other data and another model. A
// file may have moved, if its contents are the same.
absl::StatusOr<std::vector<std::string>> ChangesOnResume(const v1::ResolvedJob& before,
                                                         const v1::ResolvedJob& now,
                                                         int64_t last_step);

// The same for a fork that has yet to take a step, in which all but the model's shape may change.
// `now` has the fork of `before`, whose place in the data this converts.
absl::StatusOr<std::vector<std::string>> ChangesOnFork(const v1::ResolvedJob& before,
                                                       v1::ResolvedJob& now);

// A run that began before there were sources reads each list of files as one stream. This makes
// `now` do the same, unless it asks for something else by name. Call it before the two above.
void KeepOneStream(const v1::ResolvedJob& before, v1::ResolvedJob& now);

// Gives a resumed job the tokenizer files that its run began with, and the blend's weights up to
// `last_batch`.
void CarryInputs(const v1::ResolvedJob& before, int64_t last_batch, v1::ResolvedJob& now);

// A resumed run keeps its bits on GPUs only if it computes as it did before. So this keeps
// `choices`, and sets `now`'s first_gpu_arithmetic if the run began under a release without fused
// attention. If the user has changed a key that those depend on, it clears both.
void CarryGpuArithmetic(const v1::ResolvedJob& before, v1::ResolvedJob& now,
                        v1::GpuChoices& choices);

}  // namespace lockstep
