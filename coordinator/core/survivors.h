// Which workers have the run's state in memory while no generation does.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "absl/time/time.h"
#include "coordinator/core/clock.h"
#include "coordinator/core/membership.h"
#include "coordinator/core/step_log.h"

namespace lockstep {

// When a generation ends, each of its workers finishes the last decided update, and then reports a
// Holding. This class knows whose reports to wait for, and which of them count.
class Survivors {
 public:
  // Restores itself from `stored`. The other references must outlive the object.
  Survivors(const Membership& members, const StepLog& steps, const RunClock& clock,
            absl::Duration heartbeat_timeout, const v1::RunState& stored);

  void SaveTo(v1::RunState& state) const;

  // All ranks are ready, so the state that they hold is the run's from now on.
  void Trust(const v1::StateId& state);
  // No worker's state is to be used, until the ranks have loaded another from files. `why`
  // continues "since ...", and is empty if nobody would expect a heal.
  void Distrust(std::string why);
  // Before the first step there is nothing to keep, and the ranks may choose their devices anew.
  bool trusted() const { return lineage_ != 0 && steps_.steps_ever_decided() > 0; }
  const std::string& why_distrusted() const { return why_not_; }

  // Names the state at the step log's position.
  v1::StateId state() const;

  // Call this while the generation that is ending still has its holders.
  void AwaitHolders();
  bool Awaits(const Member& member) const {
    return awaited_.contains(member.identity.incarnation());
  }
  void OnStreamClosed(const Member& member);
  void Forget(uint64_t incarnation) { awaited_.erase(incarnation); }

  // Returns a connected worker whose report is awaited, or null.
  const Member* FindUnreported() const;
  // True while an awaited worker is not connected, and may yet be alive.
  bool AnyMayReturn() const;
  // The same, but one worker whose stream this coordinator saw close is taken for dead. So the
  // usual death is healed at once.
  bool MoreMayReturn() const;
  // Returns those of `members` that have reported the run's state, in the same order.
  std::vector<const Member*> Among(std::vector<const Member*> members) const;

 private:
  struct Wait {
    absl::Time deadline;  // For a worker that is not connected.
    bool seen_closing = false;
  };

  bool MayReturn(uint64_t incarnation, const Wait& wait) const;

  const Membership& members_;
  const StepLog& steps_;
  const RunClock& clock_;
  const absl::Duration heartbeat_timeout_;
  uint64_t lineage_;
  std::string why_not_;
  std::map<uint64_t, Wait> awaited_;  // By incarnation.
};

}  // namespace lockstep
