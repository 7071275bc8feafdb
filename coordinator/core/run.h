// The coordinator's logic, as a state machine: events and time in, effects out.
// docs/recovery.md has its rules.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/time/time.h"
#include "coordinator/core/catalog.h"
#include "coordinator/core/course.h"
#include "coordinator/core/effects.h"
#include "coordinator/core/roster.h"
#include "proto/operator.pb.h"

namespace lockstep {

// It has no I/O, clock, threads or randomness, so the same events always give the same effects.
// After each batch of events, take the effects and carry them out.
//
// run.cc has its life from start to end, run_members.cc who comes and goes, run_steps.cc the
// orders, votes and checkpoints of a generation, and run_operators.cc what people ask and are told.
class Run {
 public:
  struct Setup {
    v1::ResolvedJob job;
    std::string run_id;
    std::string checkpoint_root;
    StepReader read_step;

    // As they were stored. All are empty for a new run.
    v1::RunState state;
    v1::Membership membership;
    v1::CheckpointList checkpoints;

    std::vector<std::string> job_changes;   // Since the job was stored.
    std::optional<v1::Checkpoint> adopted;  // What a run that has lost its record goes on from.
    bool new_workers = false;               // None of the stored membership is alive.
    absl::Duration
        linger;  // How long to go on answering after an end that no restart would change.
  };

  // The longest that the caller may go without a Tick. A longer gap means that the coordinator
  // itself stood still, and the rest of it counts against no worker.
  static constexpr absl::Duration kLongestTick = absl::Milliseconds(250);

  Run(Setup setup, absl::Time now);
  Run(const Run&) = delete;
  Run& operator=(const Run&) = delete;

  // Sets the time for the events that follow. `now` is also what the record's events show.
  void Tick(absl::Time now);

  void OnMessage(StreamId stream, const v1::WorkerMessage& message);
  void OnStreamClosed(StreamId stream);
  void OnManifestWritten(const std::string& name, const absl::Status& result);

  // The coordinator was told to stop. It drains first, and its workers then wait for a successor.
  void OnStopSignal();

  absl::Status OnCommand(v1::CommandRequest::Kind kind);

  // Does all that the events and the time have made due.
  Effects TakeEffects();

  // Once set, carry out the last effects and exit with it.
  const std::optional<v1::Finish>& exit() const { return exit_; }

  v1::RunStatus Status() const;
  const v1::RunState& state() const { return state_; }
  const Roster& roster() const { return roster_; }
  const Course& course() const { return course_; }

 private:
  // A broken collective, held back for a while in case its cause shows itself.
  struct Symptom {
    absl::Time due;
    std::string message;
    std::optional<int> rank_on_bad_host;  // Who is blamed, if no peer turns out to have died.
  };

  // What one generation has heard. Workers repeat it all to a new coordinator.
  struct Heard {
    std::map<std::string, v1::RendezvousEntry> entries;
    std::map<std::string, std::vector<StreamId>> lookups;  // Those that wait for a key.
    std::set<int> ready;                                   // Since the last decision.
    std::map<int, v1::Vote> votes;                         // On the open step, by rank.
    v1::Ready first_ready;                                 // Rank 0's, which speaks for all.
    std::optional<Symptom> symptom;
    absl::Time retry_checkpoint_at = absl::InfinitePast();
    absl::Duration retry_pause = absl::Seconds(1);
    std::string checkpoint_failure;  // Of the state at the cursor.
  };

  const v1::JobSpec& spec() const { return setup_.job.spec(); }
  const v1::Cursor& cursor() const { return state_.cursor(); }
  bool RanksHaveState() const { return roster_.active() && cursor().started(); }

  // In run.cc.
  void Advance();
  void BeginDrain();
  bool CanEndDrain() const;
  void EndDrain();
  void EnforceStepTimeout();
  void End(v1::Outcome outcome, const std::string& message);
  void End(const absl::Status& failure);
  void Linger();
  v1::Event& Note(v1::Event::Kind kind, std::string message, v1::Cause cause = v1::CAUSE_NONE);
  v1::CoordinatorMessage& SendTo(std::vector<StreamId> streams);  // To fill in.
  void SendFinish(StreamId stream, const std::string& message);

  // In run_members.cc.
  void OnJoin(StreamId stream, const v1::Join& join, uint64_t generation);
  void OnLeaving(Member& member);
  void OnFailure(Member& member, const v1::Failure& failure);
  void Assign(const Member& holder);
  void WatchMembers();
  void WatchAbsentHolders();
  void NoteLoss(const Member& member, v1::Cause cause, const std::string& how);
  void Lose(const Member& member, v1::Cause cause, const std::string& how);
  void BlameHost(const Member& holder, const std::string& why);
  void StartGeneration();
  void EndGeneration(v1::Cause cause);
  void CountFailure(const std::string& what);

  // In run_steps.cc.
  void OnPublish(const v1::RendezvousEntry& entry);
  void OnLookup(StreamId stream, const std::string& key);
  void OnReady(const Member& holder, const v1::Ready& ready);
  void OnVote(Member& holder, const v1::Vote& vote);
  void Refuse(StreamId stream, uint64_t generation, const v1::Vote& vote, const std::string& why);
  void OnShard(const Member& holder, const v1::ShardReport& report);
  void SettleStep();
  void OrderIdleRanks();
  void NoteStart();
  void NoteRecovery(v1::Cause cause, int64_t steps_redone, const std::string& how);
  v1::CheckpointOrder OrderCheckpoint();
  bool Saved() const { return cursor().saved_step() == course_.position(); }
  bool NeedsCheckpoint() const;
  bool MayGoOn() const {
    return !course_.at_end() && !drain_deadline_ && !state_.paused() && !state_.stop_wanted();
  }
  std::string DescribeDivergence() const;

  // In run_operators.cc.
  void StopIfWanted();
  v1::State CurrentState() const;

  Setup setup_;
  v1::RunState& state_ = setup_.state;
  bool state_changed_ = true;
  Roster roster_;
  Course course_;
  Catalog catalog_;
  Heard heard_;
  Effects effects_;

  bool rejoining_ = false;  // The holders of the stored generation are not all back yet.
  bool stopping_ = false;
  std::multiset<std::string> blamed_hosts_;  // Since the last step was settled.
  bool suggested_bf16_ = false;
  std::optional<absl::Time> drain_deadline_;
  std::optional<v1::Finish> exit_;

  absl::Time wall_time_;
  absl::Time last_order_;  // In wall time.
  absl::Time now_;         // Wall time, less the coordinator's own stalls.
  absl::Time last_progress_;
  absl::Time next_watch_;
};

// All of a status that the record holds. The state of a run that has not ended is NOT_RUNNING.
v1::RunStatus StoredStatus(const std::string& run_id, const v1::JobSpec& spec,
                           const v1::RunState& state);

}  // namespace lockstep
