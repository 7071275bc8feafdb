// Which checkpoints a run keeps beside its newest `checkpoint.keep`.
#pragma once

#include <cstdint>
#include <set>
#include <span>
#include <vector>

#include "absl/status/statusor.h"
#include "coordinator/core/rows.h"

namespace lockstep {

// In all three, `steps` are those of the whole checkpoints, in rising order.

// Returns those that have a finite validation loss, with the lowest first.
absl::StatusOr<std::vector<int64_t>> RankByValidation(std::span<const int64_t> steps,
                                                      const StepReader& read);

// Returns nothing if none is healthy.
absl::StatusOr<std::optional<int64_t>> NewestHealthy(std::span<const int64_t> steps,
                                                     const StepReader& read);

// Returns the best, those that are kept for good, and the newest healthy one. With sampled replays,
// it adds the newest up to `verified_step`, since a faulty device may have had a part in the rest.
absl::StatusOr<std::set<int64_t>> StepsToRetain(const v1::JobSpec& spec,
                                                std::span<const int64_t> steps,
                                                int64_t verified_step, const StepReader& read);

}  // namespace lockstep
