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

namespace internal {
inline std::atomic<int> stop_signals = 0;
inline std::atomic<bool> interrupted = false;  // By SIGINT.
inline std::atomic<bool> terminated = false;   // By any other stop signal.
}  // namespace internal

// Stops SIGTERM, SIGINT and SIGHUP from killing the process, and returns a count of them that any
// thread may poll. Under nohup, SIGHUP stays ignored. It also calls IgnoreWriteSignals().
inline const std::atomic<int>& CatchStopSignals() {
  for (const int number : {SIGTERM, SIGINT, SIGHUP}) {
    const auto before = std::signal(number, [](int caught) {
      (caught == SIGINT ? internal::interrupted : internal::terminated) = true;
      ++internal::stop_signals;
    });
    if (before == SIG_IGN && number == SIGHUP) std::signal(number, SIG_IGN);
  }
  IgnoreWriteSignals();
  return internal::stop_signals;
}

// True if the process was told to stop by Ctrl-C alone. A system that sends SIGTERM soon follows it
// with SIGKILL, but a person can wait for a checkpoint.
inline bool StopIsPatient() { return internal::interrupted && !internal::terminated; }

}  // namespace lockstep
