// Where the run's time has gone.
#pragma once

#include "absl/time/time.h"
#include "proto/record.pb.h"

namespace lockstep {

// Time is booked when its use changes or a round is settled. So the totals are stored only when
// something else is too, and no new coordinator reports less than the one before.
//
// All times are times of day.
class TimeLedger {
 public:
  // The time since `stored` was written counts as paused or as waiting, the latter for at most
  // `longest_wait`. A run that was `resumed` with new workers did not exist meanwhile.
  TimeLedger(const v1::RunState& stored, bool resumed, absl::Duration longest_wait, absl::Time now);

  void SaveTo(v1::RunState& state) const;
  // Adds the wait or the pause that is under way to `totals`, which SaveTo() has written.
  void AddOpenStretch(absl::Time now, v1::Totals& totals) const;

  // A round that is not settled by then was in vain, and its time counts as waiting.
  void SwitchTo(v1::TimeUse use, absl::Time now);
  // `saving` is the part of the round's time for which a checkpoint held a rank up.
  void BookRound(v1::TimeUse use, absl::Duration saving, absl::Time now);
  // The run has ended, and its time stops.
  void Close(absl::Time now);

 private:
  absl::Duration TakeElapsed(absl::Time now);
  void Add(v1::TimeUse use, absl::Duration time);
  void BookOpenStretch(absl::Time now);

  google::protobuf::Map<int32_t, double> seconds_;
  v1::TimeUse use_;
  absl::Time since_;
  bool closed_;
};

}  // namespace lockstep
