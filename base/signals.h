// The signals that would end a program in the middle of its work.
#pragma once

#include <atomic>
#include <csignal>

namespace lockstep {

// A closed pipe or socket, or a file past its size limit, becomes an error from write().
inline void IgnoreWriteSignals() {
  std::signal(SIGPIPE, SIG_IGN);
  std::signal(SIGXFSZ, SIG_IGN);
}

// From now on SIGTERM, SIGINT and SIGHUP are only counted, in the result. Under nohup, SIGHUP
// stays ignored.
inline const std::atomic<int>& CatchStopSignals() {
  static std::atomic<int> caught = 0;
  for (const int number : {SIGTERM, SIGINT, SIGHUP}) {
    const auto before = std::signal(number, [](int) { ++caught; });
    if (before == SIG_IGN && number == SIGHUP) std::signal(number, SIG_IGN);
  }
  IgnoreWriteSignals();
  return caught;
}

}  // namespace lockstep
