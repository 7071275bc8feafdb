// Notices that a program's main loop has stopped running.
#pragma once

#include <atomic>
#include <cstdint>

namespace lockstep {

// The loop calls Pulse(), while one other thread calls CountSecond(). Until the first pulse the
// program counts as healthy, since it may be slow to start, or have no such loop.
class StallDetector {
 public:
  void Pulse() {
    seconds_since_pulse_ = 0;
    pulsed_ = true;
  }

  // Notes that a second has passed. Returns false if there has been no pulse for over a minute.
  bool CountSecond() { return !pulsed_ || ++seconds_since_pulse_ <= kLongestStallSeconds; }

 private:
  static constexpr int kLongestStallSeconds = 60;

  std::atomic<bool> pulsed_ = false;
  std::atomic<int64_t> seconds_since_pulse_ = 0;
};

}  // namespace lockstep
