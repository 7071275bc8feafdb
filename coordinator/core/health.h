// Whether a run is well, by the course of its loss. The window finds sudden jumps, and these
// functions find what has crept up or has stayed.
#pragma once

#include <cstdint>

#include "absl/status/statusor.h"
#include "coordinator/core/rows.h"

namespace lockstep {

// An update is wild if it is so many times as large as those before it.
inline constexpr double kWildUpdate = 10;

// Returns the trend after `row`, from the one before it.
v1::Trend TrendAfter(v1::Trend trend, const v1::StepRecord& row);

// The first is enough for a warning. It takes the second for the guard to step in.
bool IsFarAboveBest(double loss, const v1::Trend& trend);
bool HasRunAway(double loss, const v1::Trend& trend);

// Whether the update of `step` is wild beside that of the step before.
absl::StatusOr<bool> HasWildUpdate(int64_t step, const StepReader& read);

// Whether the weights after `step` are sound, as far as the history shows. The next step's loss is
// the test of that. Until there is one, the step's own loss and the size of its update have to do.
absl::StatusOr<bool> IsHealthy(int64_t step, const StepReader& read);

}  // namespace lockstep
