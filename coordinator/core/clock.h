// Time as the core sees it. The core reads no clock: its caller passes the time in.
#pragma once

#include <algorithm>
#include <utility>

#include "absl/time/time.h"
#include "proto/job.pb.h"

namespace lockstep {

class RunClock {
 public:
  // The longest that the caller may wait between two calls of Set(). A longer gap means that the
  // coordinator itself stood still, so the excess must not count against any worker.
  static constexpr absl::Duration kLongestTick = absl::Milliseconds(250);

  explicit RunClock(absl::Time wall_time) : wall_time_(wall_time), now_(wall_time) {}

  void Set(absl::Time wall_time) {
    const absl::Duration passed = wall_time - std::exchange(wall_time_, wall_time);
    now_ += std::clamp(passed, absl::ZeroDuration(), kLongestTick);
  }

  // The time of day, which the record and the status show.
  absl::Time wall_time() const { return wall_time_; }
  // The time of day less the coordinator's own stalls. Every deadline is on this scale.
  absl::Time now() const { return now_; }

 private:
  absl::Time wall_time_;
  absl::Time now_;
};

// A live worker whose stream broke reconnects within this time.
inline constexpr absl::Duration kReconnectWindow = absl::Milliseconds(500);

// The time limits under `faults` in the job.
struct Timeouts {
  explicit Timeouts(const v1::FaultSpec& faults)
      : heartbeat(Of(faults.heartbeat_timeout())),
        step(Of(faults.step_timeout())),
        grace_period(Of(faults.grace_period())),
        shrink_after(faults.has_shrink_after() ? Of(faults.shrink_after()) : absl::Minutes(1)) {}

  static absl::Duration Of(const google::protobuf::Duration& duration) {
    return absl::Seconds(duration.seconds()) + absl::Nanoseconds(duration.nanos());
  }

  absl::Duration heartbeat;
  absl::Duration step;
  absl::Duration grace_period;
  absl::Duration shrink_after;
};

}  // namespace lockstep
