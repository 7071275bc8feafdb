// Finds out which hosts cannot reach each other when the ranks stand still.
#pragma once

#include <cstdint>
#include <optional>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "absl/time/time.h"
#include "coordinator/core/clock.h"
#include "coordinator/core/membership.h"
#include "coordinator/core/outbox.h"

namespace lockstep {

struct Partition {
  uint64_t cut_off;  // The incarnation of a holder on the host that the fewest others can reach.
  std::string message;
  int workers_seen;  // How many were available when the survey began. A later one is no witness.
};

// In a survey, one holder on each host connects to a beacon on every other host, and on some of the
// standbys' hosts. Those break the tie when the ranks have only two. A run on one host needs none.
// Nothing here is stored.
class PartitionFinder {
 public:
  // All three must outlive the finder.
  PartitionFinder(const Membership& members, const RunClock& clock, Outbox& outbox,
                  absl::Duration heartbeat_timeout);

  // Starts a survey if the holders' heartbeats have shown no progress for a while. `broken` says
  // that a collective has failed, which needs no wait. Call it often while the ranks have work.
  void Watch(bool broken);
  // Makes one survey of ranks on GPUs that have connected, to learn whose beacons work at all.
  void Calibrate();
  void AddResult(const Member& holder, const v1::SurveyResult& result);
  // The ranks have finished a round, so nothing holds them up.
  void Reset();
  void EndGeneration() {
    survey_.reset();
    Reset();
  }

  // Set once two surveys in a row have found holders that cannot reach each other.
  const std::optional<Partition>& partition() const { return partition_; }
  // True while a survey may yet explain a collective that has failed.
  bool investigating() const { return survey_ || suspected_; }

 private:
  // The workers that share a host and an address.
  struct Site {
    v1::Join speaker;
    bool has_rank;
  };

  struct Survey {
    std::vector<Site> sites;
    std::set<int> awaited;
    std::set<std::pair<int, int>> failed;  // Each pair is a site, and one that it did not reach.
    absl::Time deadline;
    int workers_seen;
  };

  void StartSurvey();
  // Whether a failure to reach the beacon says anything of the collectives.
  bool Matters(const v1::Beacon& beacon) const;
  void Conclude(const Survey& survey);
  Partition Describe(const Survey& survey, const std::vector<std::set<int>>& conflicts) const;

  const Membership& members_;
  const RunClock& clock_;
  Outbox& outbox_;
  const absl::Duration heartbeat_timeout_;

  std::set<std::string> ever_reached_;  // The addresses of beacons.
  int64_t number_ = 0;                  // Of the last survey.
  int64_t progress_ = 0;                // A sum that changes whenever a holder gets further.
  absl::Time next_survey_;
  absl::Duration pause_;  // It grows while the surveys find nothing, as in a long step.
  bool asked_about_break_ = false;
  std::optional<Survey> survey_;
  bool suspected_ = false;
  std::optional<Partition> partition_;
};

}  // namespace lockstep
