// Decides which worker is at fault when one disappears, falls silent or holds up a step. It only
// names the worker, and Run acts on that.
#pragma once

#include <optional>
#include <string>

#include "absl/time/time.h"
#include "coordinator/core/clock.h"
#include "coordinator/core/generation_state.h"
#include "coordinator/core/membership.h"
#include "coordinator/core/phase.h"

namespace lockstep {

// When a worker dies, its peers usually notice first, as a collective that breaks. Their report is
// held back for a while, so that the record can name the dead worker and not a witness.
struct BrokenCollective {
  absl::Time due;  // If no worker has been found dead by then, the report itself is the cause.
  std::string message;
  std::optional<int> rank_on_bad_host;  // Set if the reporter suspects its own host.
};

struct Absence {
  const Member* holder;
  // True if the holder most likely left in a drain, together with the previous coordinator.
  bool drained;
};

// Nothing here is stored: a new coordinator gives every worker its full time again.
class FailureDetector {
 public:
  // `members` and `clock` must outlive the detector.
  FailureDetector(const Membership& members, const RunClock& clock,
                  absl::Duration heartbeat_timeout);

  void ReportLostPeer(std::string message);
  void ReportBadHost(int rank, std::string message);
  void EndGeneration() { broken_.reset(); }
  bool collective_broke() const { return broken_.has_value(); }

  // The searches below visit every member, so they are not worth making after each message. Returns
  // true if it is time for them, and then starts the next period.
  bool TakeCheckDue();

  // An absent holder is worth waiting for while it has state to lose and the generation could go
  // on. Returns one that is no longer worth it. `state_saved` says that the ranks are idle, and
  // that their state is in a checkpoint. The holder loses its rank but is not fenced, so it may
  // rejoin. `rescue_wanted` says that a checkpoint is waited for, which the others could write.
  std::optional<Absence> FindHolderToReplace(bool state_saved, bool rescue_wanted) const;

  // Returns a member that has sent nothing for `faults.heartbeat_timeout`, or null.
  const Member* FindSilentMember() const;

  // Returns the report of a broken collective once the wait for a better explanation is over.
  std::optional<BrokenCollective> FindUnexplainedCollective() const;

  // Returns the holder to blame for a run that makes no progress. Requires a generation. `writer`
  // is a rank whose checkpoint shard everyone else is waiting for, if there is one.
  const Member& FindFurthestBehind(const GenerationState& generation, RunPhase phase,
                                   std::optional<int> writer) const;

 private:
  const Membership& members_;
  const RunClock& clock_;
  const absl::Duration heartbeat_timeout_;
  std::optional<BrokenCollective> broken_;
  absl::Time next_check_;
};

}  // namespace lockstep
