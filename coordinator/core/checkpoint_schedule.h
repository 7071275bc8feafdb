// When a run that is training writes its next checkpoint.
#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>

#include "absl/time/time.h"
#include "coordinator/core/clock.h"
#include "proto/job.pb.h"

namespace lockstep {

// All times are times of day. Only that of the last commit outlasts a coordinator.
class CheckpointSchedule {
 public:
  // `last` is the time of the run's last commit, or else of the coordinator's start. `spec`
  // must outlive the schedule, which follows changes to it.
  CheckpointSchedule(const v1::JobSpec& spec, absl::Time last) : spec_(spec), last_(last) {}

  // The ranks have just gone from step `before` to `after`. Catch-up passes over recorded skips, so
  // that may jump a multiple of the period. `busy` is true while a checkpoint is being written.
  bool IsDue(int64_t before, int64_t after, bool busy, absl::Time now) const {
    if (now < resting_until_ || after == before) return false;
    const auto passes = [&](int64_t period) {
      return period > 0 && after / period > before / period;
    };
    return passes(spec_.checkpoint().every_steps()) ||
           passes(spec_.checkpoint().keep_every_steps()) ||
           (now >= retry_.value_or(last_ + every()) && !busy);
  }

  void OnOrdered(absl::Time now) { ordered_ = now; }

  void OnCommitted(absl::Time now) {
    last_ = now;
    retry_.reset();
    resting_until_ = absl::InfinitePast();
    pause_ = kFirstPause;
  }

  // A checkpoint that failed is tried again at a later step, after a pause that grows. Storage that
  // hangs holds up a step each time, so no try follows until the run has had four times as long.
  void OnFailed(absl::Time now) {
    const absl::Duration took = now - std::min(ordered_, now);
    if (took > kFirstPause) resting_until_ = now + std::min(4 * took, kLongestPause);
    retry_ = now + std::min(pause_, every());
    pause_ = std::min(2 * pause_, kLongestPause);
  }

 private:
  static constexpr absl::Duration kFirstPause = absl::Seconds(1);
  static constexpr absl::Duration kLongestPause = absl::Minutes(5);

  absl::Duration every() const {
    return spec_.checkpoint().has_every() ? Timeouts::Of(spec_.checkpoint().every())
                                          : absl::InfiniteDuration();
  }

  const v1::JobSpec& spec_;
  absl::Time last_;
  std::optional<absl::Time> retry_;  // Set after a failure.
  absl::Time ordered_ = absl::InfiniteFuture();
  absl::Time resting_until_ = absl::InfinitePast();
  absl::Duration pause_ = kFirstPause;
};

}  // namespace lockstep
