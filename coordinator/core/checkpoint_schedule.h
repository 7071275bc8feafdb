// When a run that is training writes its next checkpoint.
#pragma once

#include <algorithm>
#include <cstdint>

#include "absl/time/time.h"
#include "coordinator/core/clock.h"
#include "proto/job.pb.h"

namespace lockstep {

// All times are times of day. Only that of the last commit outlasts a coordinator.
class CheckpointSchedule {
 public:
  // `last` is the time of the run's last commit, or else of the coordinator's start.
  CheckpointSchedule(const v1::CheckpointSpec& spec, absl::Time last)
      : every_steps_(spec.every_steps()),
        every_(spec.has_every() ? Timeouts::Of(spec.every()) : absl::InfiniteDuration()),
        next_(last + every_) {}

  // The ranks have just gone from step `before` to `after`. Catch-up passes over recorded skips, so
  // that may jump a multiple of the period. `busy` is true while a checkpoint is being written.
  bool IsDue(int64_t before, int64_t after, bool busy, absl::Time now) const {
    if (now < resting_until_ || after == before) return false;
    return (every_steps_ > 0 && after / every_steps_ > before / every_steps_) ||
           (now >= next_ && !busy);
  }

  void OnOrdered(absl::Time now) { ordered_ = now; }

  void OnCommitted(absl::Time now) {
    next_ = now + every_;
    resting_until_ = absl::InfinitePast();
    pause_ = kFirstPause;
  }

  // A checkpoint that failed is tried again at a later step, after a pause that grows. Storage that
  // hangs holds up a step each time, so no try follows until the run has had four times as long.
  void OnFailed(absl::Time now) {
    const absl::Duration took = now - std::min(ordered_, now);
    if (took > kFirstPause) resting_until_ = now + std::min(4 * took, kLongestPause);
    next_ = now + std::min(pause_, every_);
    pause_ = std::min(2 * pause_, kLongestPause);
  }

 private:
  static constexpr absl::Duration kFirstPause = absl::Seconds(1);
  static constexpr absl::Duration kLongestPause = absl::Minutes(5);

  const int64_t every_steps_;
  const absl::Duration every_;
  absl::Time next_;
  absl::Time ordered_ = absl::InfiniteFuture();
  absl::Time resting_until_ = absl::InfinitePast();
  absl::Duration pause_ = kFirstPause;
};

}  // namespace lockstep
