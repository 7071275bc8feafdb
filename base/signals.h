// The signals that would end a program in the middle of its work.
#pragma once

#include <atomic>
#include <csignal>

namespace lockstep {

// Makes write() return an error, and not kill the process, if a pipe or socket is closed or a file
// reaches its size limit.
inline void IgnoreWriteSignals() {
  std::signal(SIGPIPE, SIG_IGN);
  std::signal(SIGXFSZ, SIG_IGN);
}

// Stops SIGTERM, SIGINT and SIGHUP from killing the process, and returns a count of them that any
// thread may poll. Under nohup, SIGHUP stays ignored. It also calls IgnoreWriteSignals().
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
