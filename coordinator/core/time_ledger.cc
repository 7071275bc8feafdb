#include "coordinator/core/time_ledger.h"

#include <algorithm>
#include <utility>

namespace lockstep {

TimeLedger::TimeLedger(const v1::RunState& stored, bool resumed, absl::Duration longest_wait,
                       absl::Time now)
    : seconds_(stored.totals().seconds()),
      use_(stored.paused() ? v1::TIME_USE_PAUSED : v1::TIME_USE_WAITING),
      since_(absl::FromUnixMicros(stored.totals().seconds_unix_micros())),
      closed_(stored.has_finish() && since_ == absl::UnixEpoch()) {
  if (resumed || since_ == absl::UnixEpoch()) since_ = now;
  if (!stored.paused()) since_ = std::max(since_, now - longest_wait);
}

void TimeLedger::SaveTo(v1::RunState& state) const {
  *state.mutable_totals()->mutable_seconds() = seconds_;
  state.mutable_totals()->set_seconds_unix_micros(closed_ ? 0 : absl::ToUnixMicros(since_));
}

void TimeLedger::AddOpenStretch(absl::Time now, v1::Totals& totals) const {
  if (closed_ || now < since_ || (use_ != v1::TIME_USE_WAITING && use_ != v1::TIME_USE_PAUSED))
    return;
  (*totals.mutable_seconds())[use_] += absl::ToDoubleSeconds(now - since_);
}

void TimeLedger::SwitchTo(v1::TimeUse use, absl::Time now) {
  if (use == use_) return;
  BookOpenStretch(now);
  use_ = use;
}

void TimeLedger::BookRound(v1::TimeUse use, absl::Duration saving, absl::Time now) {
  // After a coordinator's restart, the last vote may come in the batch that ends a wait.
  SwitchTo(use, now);
  const absl::Duration elapsed = TakeElapsed(now);
  Add(v1::TIME_USE_SAVING, std::min(saving, elapsed));
  Add(use, elapsed - std::min(saving, elapsed));
}

void TimeLedger::Close(absl::Time now) {
  BookOpenStretch(now);
  closed_ = true;
}

absl::Duration TimeLedger::TakeElapsed(absl::Time now) {
  return std::max(now - std::exchange(since_, now), absl::ZeroDuration());
}

void TimeLedger::Add(v1::TimeUse use, absl::Duration time) {
  if (time > absl::ZeroDuration()) seconds_[use] += absl::ToDoubleSeconds(time);
}

void TimeLedger::BookOpenStretch(absl::Time now) {
  const bool in_round = use_ == v1::TIME_USE_TRAINING || use_ == v1::TIME_USE_REDOING;
  Add(in_round ? v1::TIME_USE_WAITING : use_, TakeElapsed(now));
}

}  // namespace lockstep
