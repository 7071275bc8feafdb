// What `--step` means to `lockstep export` and `lockstep fork`.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "coordinator/record/record.h"

namespace lockstep {

struct StepChoice {
  enum Kind : uint8_t { kNewest, kBest, kStep };

  // `text` is a step, "best", or empty for the newest.
  static absl::StatusOr<StepChoice> Parse(const std::string& text);

  Kind kind = kNewest;
  int64_t step = 0;
};

// Returns the names to try, of those given newest first: all of them for kNewest, and otherwise
// one. `where` is for messages. kBest requires a record.
absl::StatusOr<std::vector<std::string>> ChooseAmong(std::vector<std::string> names,
                                                     StepChoice choice, const std::string& where,
                                                     const Record* record);

// The same, among the checkpoints that the record lists.
absl::StatusOr<std::vector<std::string>> ChooseInRun(const RunFolder& run, StepChoice choice);

// Logs a warning if the run's history shows that the weights after `step` are not sound.
absl::Status WarnIfUnhealthy(const RunFolder& run, int64_t step);

}  // namespace lockstep
