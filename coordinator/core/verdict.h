// What the votes of one round come to.
#pragma once

#include <cstdint>
#include <variant>

#include "proto/control.pb.h"
#include "proto/record.pb.h"

namespace lockstep {

// A step that the history did not have is now applied or skipped.
struct StepDecided {
  v1::Decision decision;
  // False if the step had been decided once before, and then a replay superseded it.
  bool first_time = false;
};

// In catch-up, the votes repeated a recorded update exactly. The recorded decision stands.
struct StepReplayed {
  v1::Decision decision;
};

// In catch-up, the votes differed from the record. The steps from `step` to `last_superseded` leave
// the history, and `step` is computed again as a new step.
struct ReplayMismatched {
  int64_t step = 0;
  int64_t last_superseded = 0;
};

// The round measured the validation loss, and trained nothing.
struct Validated {
  v1::Validation validation;
};

// The guard has not decided the step, and it is to be computed again.
struct StepPostponed {};

using Verdict = std::variant<StepDecided, StepReplayed, ReplayMismatched, Validated, StepPostponed>;

// Returns the verdict as the workers receive it, without its round or further orders. The protocol
// has one message for all verdicts. For the last three it has neither `apply`
// nor a skip reason, since a worker does the same after each: it leaves its weights alone.
inline v1::Decision ToDecision(const Verdict& verdict, int64_t step) {
  if (const auto* decided = std::get_if<StepDecided>(&verdict)) return decided->decision;
  if (const auto* replayed = std::get_if<StepReplayed>(&verdict)) return replayed->decision;
  v1::Decision no_update;
  no_update.set_step(step);
  return no_update;
}

}  // namespace lockstep
