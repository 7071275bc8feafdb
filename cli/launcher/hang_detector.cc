#include "cli/launcher/hang_detector.h"

#include <algorithm>
#include <utility>

#include "job/job_file.h"

namespace lockstep {
namespace {

constexpr absl::Duration kShortestLimit = absl::Seconds(1);

}  // namespace

std::vector<HangDetector::Hang> HangDetector::Check(absl::Time now,
                                                    const CoordinatorState& coordinator,
                                                    const v1::FaultSpec& faults) {
  const absl::Duration elapsed = std::min(now - std::exchange(last_check_, now), kLongestGap);
  std::vector<Hang> hangs;
  // The limit is half of the job's timeout, so that a replacement is up before the others give up.
  const auto watch = [&](const char* program, pid_t pid, absl::Duration& silence,
                         const google::protobuf::Duration& timeout) {
    const absl::Duration limit = std::max(ToDuration(timeout) / 2, kShortestLimit);
    silence += elapsed;
    if (silence <= limit) return;
    hangs.push_back({program, pid, limit});
    silence = absl::ZeroDuration();
  };

  if (coordinator.showed_life || coordinator.pid == 0) coordinator_silence_ = absl::ZeroDuration();
  watch("lockstep-coordinator", coordinator.pid, coordinator_silence_, faults.coordinator_outage());
  // A worker cannot join a coordinator that is absent or silent, so that time does not count.
  if (!coordinator.listening || coordinator_silence_ > kShortestLimit) return hangs;
  for (auto& [pid, silence] : worker_silence_)
    watch("lockstep-worker", pid, silence, faults.step_timeout());
  return hangs;
}

}  // namespace lockstep
