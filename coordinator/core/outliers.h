// The guard's rule for a step that stands out. docs/guard.md describes it.
#pragma once

#include <string>

#include "coordinator/core/scaler.h"
#include "coordinator/core/window.h"

namespace lockstep {

// `row` is what the votes would make of a step without the guard.
bool IsOutlier(const v1::GuardSpec& guard, const Scaler& scaler, const Window& window,
               const v1::StepRecord& row);

// Continues "step 7 has ...". Requires an outlier whose forward pass has not overflowed.
std::string DescribeOutlier(const v1::GuardSpec& guard, const Window& window,
                            const v1::StepRecord& row);

// Returns `row` as a skip that leaves the scaler as it was after the step `before`.
v1::StepRecord SkippedAsSpike(v1::StepRecord row, const v1::StepRecord& before);

}  // namespace lockstep
