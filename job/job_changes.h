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

// What a resumed run keeps of the choices that its ranks made for the job `before`. It keeps none
// if a key that they depend on has changed.
v1::GpuChoices GpuChoicesOnResume(const v1::ResolvedJob& before, v1::GpuChoices stored,
                                  const v1::ResolvedJob& now);

}  // namespace lockstep
