// Keeps the counts that the metrics show.
#pragma once

#include <string_view>

#include "absl/time/time.h"
#include "proto/record.pb.h"

namespace lockstep {

// Each copies one owner's share of the totals, for restoring and for saving.
void CopyStepTotals(const v1::Totals& from, v1::Totals& to);
void CopyEventTotals(const v1::Totals& from, v1::Totals& to);

void CountStep(const v1::StepRecord& step, v1::Totals& totals);
// The part of CountStep() that is only for a skipped step.
void CountSkip(const v1::StepRecord& step, v1::Totals& totals);

// Returns a new event, to which the caller adds its generation and step.
v1::Event CountedEvent(v1::Event::Kind kind, std::string_view message, absl::Time wall_time,
                       v1::Totals& totals);

}  // namespace lockstep
