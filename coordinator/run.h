// The coordinator's logic, as a state machine: events and time in, effects out.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/time/time.h"
#include "coordinator/effects.h"
#include "coordinator/roster.h"
#include "coordinator/scaler.h"

namespace lockstep {

// It has no I/O, clock, threads or randomness, so the same events always give the same effects.
// After each call, take the effects and carry them out.
class Run {
 public:
  struct Setup {
    v1::ResolvedJob job;
    std::string run_id;
    std::string checkpoint_root;
  };

  // The longest that the caller may go without a Tick. A longer gap means that the coordinator
  // itself stood still, and the rest of it counts against no worker.
  static constexpr absl::Duration kLongestTick = absl::Milliseconds(250);

  Run(Setup setup, absl::Time now);

  // Sets the time for the events that follow, and enforces deadlines.
  void Tick(absl::Time now);

  void OnMessage(StreamId stream, const v1::WorkerMessage& message);
  void OnStreamClosed(StreamId stream);
  void OnCheckpointCommitted(int64_t step, const absl::Status& result);

  // Ends the run, unless it has ended.
  void End(v1::Outcome outcome, const std::string& message);

  std::vector<Effect> TakeEffects() { return std::exchange(effects_, {}); }

  const std::optional<v1::Finish>& finish() const { return finish_; }
  const v1::StepRecord& last_step() const { return last_; }
  int workers_connected() const { return roster_.connected(); }

 private:
  struct PendingCheckpoint {
    effect::CommitCheckpoint commit;
    std::map<int, v1::Shard> shards;  // By rank.
  };

  const v1::JobSpec& spec() const { return setup_.job.spec(); }

  void OnJoin(StreamId stream, const v1::Join& join);
  void OnPublish(const v1::RendezvousEntry& entry);
  void OnLookup(StreamId stream, const std::string& key);
  void OnReady(const Member& member, const v1::Ready& ready);
  void OnVote(const Member& member, const v1::Vote& vote);
  void OnShard(const Member& member, const v1::Shard& shard);
  void OnFailure(const Member& member, const v1::Failure& failure);

  void DecideStep();
  void OrderCheckpoint(v1::StepRecord& step);
  void Lose(const Member& member, const std::string& how);
  void Refuse(StreamId stream, const std::string& why);
  std::string DescribeDelay() const;
  std::string DescribeDivergence() const;

  // The message of a new Send effect, to fill in.
  v1::CoordinatorMessage& SendTo(std::vector<StreamId> streams);
  void Announce(std::string message) {
    effects_.emplace_back(effect::Announce{std::move(message)});
  }

  const Setup setup_;
  const Scaler scaler_;
  const uint64_t generation_ = 1;
  Roster roster_;

  std::map<std::string, v1::RendezvousEntry> rendezvous_;
  std::map<std::string, std::vector<StreamId>> lookups_;  // Those that wait for a key.
  std::set<int> ready_;

  v1::StepRecord last_;
  std::map<int, v1::Vote> votes_;  // On the step after `last_`, by rank.
  std::map<int64_t, PendingCheckpoint> checkpoints_;
  std::optional<v1::Finish> finish_;
  bool suggested_bf16_ = false;

  absl::Time wall_time_;
  absl::Time last_decision_;  // In wall time.
  absl::Time now_;            // Wall time, less the coordinator's own stalls.
  absl::Time last_progress_;
  // A broken collective, held back for a moment in case its cause shows itself.
  std::optional<std::pair<absl::Time, std::string>> symptom_;

  std::vector<Effect> effects_;
};

}  // namespace lockstep
