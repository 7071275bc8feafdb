// Reads the steps of a live run as they are recorded, and notices when the run takes some back.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "coordinator/record/record.h"

namespace lockstep {

class StepFollower {
 public:
  // Forgets the visited steps that are no longer in the record, as after a rollback. If there are
  // any, it returns the step before the first of them.
  absl::StatusOr<std::optional<int64_t>> Rewind(const Record& record);

  // Visits the steps after the last visited one. The newest step waits for the next or for the
  // run's end, because its update norm and its validation loss are added to the record later.
  absl::Status VisitNewSteps(const Record& record, bool run_has_ended,
                             absl::FunctionRef<void(const v1::StepRecord&)> visit);

 private:
  int64_t last_step_ = 0;
  // One for each visited step, up to `last_step_`. A record need not begin at step 1.
  std::vector<size_t> fingerprints_;
};

}  // namespace lockstep
