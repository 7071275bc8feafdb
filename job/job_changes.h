// What may change in a job when its run is resumed.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "proto/control.pb.h"
#include "proto/job.pb.h"

namespace lockstep {

// Describes each changed key, as in "steps changed from 100 to 200". One that cannot take effect
// after `last_step` is bad input, and so are other data and another model. Files may move.
absl::StatusOr<std::vector<std::string>> ChangesOnResume(const v1::ResolvedJob& before,
                                                         const v1::ResolvedJob& now,
                                                         int64_t last_step);

// Carries what decides the bits of a step on GPUs over to a resumed run: sets `now`'s
// first_gpu_arithmetic, and keeps `choices`. If a key behind them has changed, it clears both.
void CarryGpuArithmetic(const v1::ResolvedJob& before, v1::ResolvedJob& now,
                        v1::GpuChoices& choices);

}  // namespace lockstep
