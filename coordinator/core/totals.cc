#include "coordinator/core/totals.h"

#include <algorithm>
#include <set>

#include "base/text.h"

namespace lockstep {

void CopyStepTotals(const v1::Totals& from, v1::Totals& to) {
  to.set_steps(from.steps());
  to.set_applied(from.applied());
  to.set_tokens(from.tokens());
  to.set_redone(from.redone());
  *to.mutable_skipped() = from.skipped();
  *to.mutable_origins() = from.origins();
  to.set_applied_step(from.applied_step());
  to.set_applied_unix_micros(from.applied_unix_micros());
}

void CopyEventTotals(const v1::Totals& from, v1::Totals& to) {
  *to.mutable_events() = from.events();
  *to.mutable_recoveries() = from.recoveries();
  *to.mutable_diagnoses() = from.diagnoses();
}

void CountStep(const v1::StepRecord& step, v1::Totals& totals) {
  totals.set_steps(std::max(totals.steps(), step.decision().step()));
  totals.set_tokens(totals.tokens() + step.tokens());
  if (step.decision().apply()) return totals.set_applied(totals.applied() + 1);
  CountSkip(step, totals);
}

void CountSkip(const v1::StepRecord& step, v1::Totals& totals) {
  ++(*totals.mutable_skipped())[step.decision().reason()];
  std::set<int> ranks;
  for (const v1::Origin& origin : step.origins()) ranks.insert(origin.rank());
  for (const int rank : ranks) ++(*totals.mutable_origins())[rank];
}

v1::Event CountedEvent(v1::Event::Kind kind, std::string_view message, absl::Time wall_time,
                       v1::Totals& totals) {
  ++(*totals.mutable_events())[kind];
  v1::Event event;
  event.set_kind(kind);
  event.set_unix_micros(absl::ToUnixMicros(wall_time));
  event.set_message(Printable(message));
  return event;
}

}  // namespace lockstep
