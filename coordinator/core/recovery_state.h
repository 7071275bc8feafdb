// Why the run is recovering, and whether another restart is worth trying.
#pragma once

#include <set>
#include <string>
#include <utility>

#include "proto/record.pb.h"

namespace lockstep {

class RecoveryState {
 public:
  RecoveryState(int max_restarts, const v1::RunState& stored)
      : max_restarts_(max_restarts), cause_(stored.recovering()), failures_(stored.failures()) {}

  void SaveTo(v1::RunState& state) const {
    state.set_recovering(cause_);
    state.set_failures(failures_);
  }

  // A recovery lasts from the end of a generation until the ranks of a later one are ready. Outside
  // a recovery the cause is CAUSE_NONE.
  v1::Cause cause() const { return cause_; }
  void Begin(v1::Cause cause) { cause_ = cause; }
  v1::Cause Finish() { return std::exchange(cause_, v1::CAUSE_NONE); }

  // Returns false once the failures since the last new step or checkpoint exceed the job's
  // `faults.max_restarts`. Replayed steps do not reset the count, or a run that always fails at the
  // same step would never end.
  [[nodiscard]] bool CountFailure() { return ++failures_ <= max_restarts_; }
  void ResetFailures() { failures_ = 0; }

  // Returns false once one host has been blamed twice, or any hosts three times, with no round
  // settled between. New workers would then most likely fail in the same way.
  [[nodiscard]] bool BlameHost(const std::string& host) {
    blamed_hosts_.insert(host);
    return blamed_hosts_.count(host) < 2 && blamed_hosts_.size() < 3;
  }
  void ForgiveHosts() { blamed_hosts_.clear(); }

 private:
  const int max_restarts_;
  v1::Cause cause_;
  int failures_;
  std::multiset<std::string> blamed_hosts_;  // Not stored.
};

}  // namespace lockstep
