// The coordinator's logic as a state machine: messages and time go in, and effects come out.
//
// A step, in the functions of run.cc:
//   1. OrderIdleRanks() opens a round. Each rank computes its gradients and votes: OnVote().
//   2. With the last vote, SettleRound() has the step log reach a verdict. On a new step that is
//      the guard's, which may want it computed again first. run_guard.cc carries out its rulings.
//   3. Advance() hands over the step's row and the decision. ExecuteEffects() stores the first
//      and then sends the second. The decision usually opens the next round too.
//
// A recovery, which begins in run_failures.cc:
//   1. DetectFailures() or OnFailure() finds that a holder is lost. BecomeWaitingForWorkers() ends
//      the generation, and the survivors abort their collectives.
//   2. Each survivor finishes the last decided update, and reports what it holds: OnHolding().
//      If no successor is at hand, Rescue() in run_rescue.cc has them write a checkpoint.
//   3. Once enough workers have passed their checkups, FillRanks() in run_healing.cc chooses the
//      next generation's size, its workers and the source of its state. BecomeLoading() begins it.
//   4. When all ranks are ready, FinishLoading() in run_joining.cc ends the recovery. After a heal,
//      the next round is the one that was open. Otherwise the recorded steps since the checkpoint
//      are replayed first.
//
// A resize is the same, with no failure before it.
//
// If only the coordinator dies, its successor restores the phase and the generation from the
// record. The workers reconnect and repeat their votes, and no step is redone. See
// docs/recovery.md.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/time/time.h"
#include "coordinator/core/change_detector.h"
#include "coordinator/core/checkpoint_schedule.h"
#include "coordinator/core/checkpoint_tracker.h"
#include "coordinator/core/clock.h"
#include "coordinator/core/copies.h"
#include "coordinator/core/effects.h"
#include "coordinator/core/event_log.h"
#include "coordinator/core/failure_detector.h"
#include "coordinator/core/generation_state.h"
#include "coordinator/core/guard.h"
#include "coordinator/core/host_faults.h"
#include "coordinator/core/membership.h"
#include "coordinator/core/operator_requests.h"
#include "coordinator/core/outbox.h"
#include "coordinator/core/partition_finder.h"
#include "coordinator/core/phase.h"
#include "coordinator/core/recovery_state.h"
#include "coordinator/core/rendezvous.h"
#include "coordinator/core/run_status.h"
#include "coordinator/core/state_machine.h"
#include "coordinator/core/step_log.h"
#include "coordinator/core/survivors.h"
#include "coordinator/core/time_ledger.h"
#include "coordinator/core/update_norms.h"
#include "proto/operator.pb.h"

namespace lockstep {

// Run owns the phase and decides what happens next. The rest of the state belongs to its parts,
// none of which changes another.
class Run final : public StateMachine {
 public:
  struct Setup {
    v1::ResolvedJob job;
    std::string run_id;
    std::string run_dir;  // For the commands that its messages advise.
    std::string checkpoint_root;
    std::string storage_mark;  // See checkpoint/mark.h.
    // The name of each tensor id in votes. This is all that the core knows of the model.
    std::vector<std::string> tensor_names;
    StepReader read_step;

    // What the record holds. All three are empty for a new run.
    v1::RunState state;
    v1::Membership membership;
    v1::CheckpointList checkpoints;

    // One line for each key in which `job` differs from the stored job.
    std::vector<std::string> job_changes;
    bool job_is_stored = false;  // True if the record has just this job already.
    // The checkpoint from which a run that has lost its record goes on.
    std::optional<v1::Checkpoint> adopted;
    std::string lost_steps;  // Says so, if the record has lost steps that it once had.
    // True if the stored holders are known to be dead, so that the run need not wait for them.
    bool new_workers = false;
    // True if every worker runs on this host, so that no better host can be waited for.
    bool one_host = false;
    // How many hosts are to bring workers, or 0 if that is not known.
    int hosts = 0;
    // If false, no generation begins until OnStorageOpened().
    bool storage_open = true;
    // How long the coordinator stays up after an outcome that no restart would change.
    absl::Duration linger;
  };

  Run(const Setup& setup, absl::Time wall_time);

  void Tick(absl::Time wall_time) override { clock_.Set(wall_time); }
  void OnMessage(StreamId stream, const v1::WorkerMessage& message) override;
  void OnStreamClosed(StreamId stream) override;
  absl::Status OnCommand(v1::CommandRequest::Kind kind) override;
  absl::Status OnIntervention(const v1::CommandRequest& request) override;
  void OnEditsIgnored(const std::string& warning) override {
    events_.Add(v1::Event::KIND_COMMAND, warning);
  }
  void OnRecordRestored(const std::string& how) override {
    events_.Add(v1::Event::KIND_RECORD_RESTORED, how);
  }
  void OnStopSignal(bool patient) override;
  Effects Advance() override;

  // These four report the work on the checkpoints' storage.
  void OnManifestWritten(const std::string& name, const absl::Status& result);
  // The storage has been checked, and has the run's mark.
  void OnStorageOpened() { storage_open_ = true; }
  // Whether the coordinator's own host has that storage mounted, and has just written to it.
  void OnStorageSeen(bool usable);
  void OnInspected(const Inspection& inspection, const absl::Status& found);

  const std::optional<v1::Finish>& exit() const override { return exit_; }
  RunPhase phase() const { return phase_; }
  bool has_ended() const override { return phase_ == RunPhase::kEnded; }
  const v1::ResolvedJob& job() const override { return job_; }
  v1::RunStatus Status() const override;

 private:
  // The transitions of phase.h.
  void BecomeLoading(Opening opening);
  void BecomeIdle();
  void BecomeStepping();
  void BecomeWaitingForWorkers(v1::Cause cause);
  void BecomeEnded(v1::Outcome outcome, const std::string& message);

  // Messages from workers.
  void OnJoin(StreamId stream, const v1::Join& join, uint64_t generation);
  std::optional<std::string> ReasonToRefuseRelease(const v1::Join& join) const;
  void OnHolderMessage(const Member& holder, const v1::WorkerMessage& message);
  void OnVote(const Member& holder, const v1::Vote& vote);
  void OnUpdateSize(const Position& reporter, const v1::UpdateSize& size);
  void OnShard(Axis writer, const v1::ShardReport& report);
  void OnCheckup(const Member& member, const v1::CheckupResult& result);
  void OnHolding(const Member& member, const v1::Holding& holding);
  void OnRescued(const Member& member, const v1::RescueReport& report);
  void OnBadCopy(const Member& holder, const std::string& complaint);
  void OnLeaving(const Member& member, bool patient);
  void OnFailure(const Member& member, const v1::Failure& failure);

  void OnProbeSought(const ProbeSearch& search, const absl::Status& found);
  void OnDamageChecked(const DamageCheck& check, const absl::Status& found);
  void OnCheckpointFailed(const CheckpointTracker::Failure& failed);

  // The work that Advance() does, in this order. Each first checks whether it is due.
  void DetectFailures();
  void Intervene();
  void SettleRound();
  void CompareCopies();
  void Rescue();
  void FinishDrain();
  void StopIfRequested();
  void AskForCheckups();
  void FillRanks();
  void FinishLoading();
  void OrderIdleRanks();
  void FinishGivingUp();
  void EnforceStepTimeout();
  void ExitOnceWorkersKnow();

  v1::StepOrder NextRound() { return guard_.Complete(steps_.NextRound()); }
  // Returns false if the ruling has ended the generation or the run.
  bool CarryOut(const Ruling& ruling, const v1::StepOrder& round);
  void FenceFaultyWorker(uint64_t incarnation);
  void GiveUpOnWeights(int64_t sound_step);
  // Returns the nearest step to `step` that a rollback of the guard's can reach at a fair cost.
  int64_t ReachableStep(int64_t step) const;
  // Returns false, having ended the run, if the record cannot be read.
  bool RollBack(int64_t step, bool by_guard);
  int64_t EarliestStep() const;  // That any rollback can reach.
  bool HasJustRolledBack() const;
  void NoteShiftedBatches();
  absl::Status Follow(const v1::Intervention& intervention);
  absl::Status RequireWorkersToKnow(const v1::Intervention& intervention) const;
  void StoreJob();
  void Complete();
  std::string AdviseGoingBack() const;
  std::set<int64_t> StepsToRetain(std::optional<int64_t> new_step = std::nullopt) const;
  bool IsAmongBest() const;  // Whether the state at the position is one for `checkpoint.keep_best`.

  absl::Status PrepareToLoad(Opening& opening);
  void EndOnError(const absl::Status& error);
  void FailAudit(const std::string& what);
  bool RejectCpuAmongGpus();  // Returns whether there was one.
  // Returns why `copies` and `candidates` cannot heal a generation, or nothing if they can.
  std::optional<std::string> ReasonNotToHeal(const Copies& copies,
                                             const std::vector<const Member*>& candidates) const;
  // Without ranks that have the state: whether waiting may yet get it into a checkpoint.
  bool MayYetSave() const;
  std::string ReasonNotToRescue() const;  // Requires !MayYetSave().
  // With such ranks: whether those that are connected could rescue it, if the generation ended.
  bool MaySaveWithoutAbsentHolders() const;
  bool RescueIsBeingWritten() const;
  Copies CopiesAmong(const std::vector<const Member*>& members) const {
    return Copies(spec().parallel(), survivors_.Among(members));
  }
  // The most replicas, up to the job's, that so many workers make.
  int ReplicasOf(size_t workers) const;
  bool WaitsBeforeShrinking(bool heals) const;
  // Sets `opening.placed`. Returns false instead while the run waits for a better placement.
  bool PlaceOrWait(const std::vector<const Member*>& candidates, Opening& opening);
  void WarnOfSplitGroups();
  bool ResizeIsDue() const;
  void SetAside(const std::string& host);

  void Dismiss(std::vector<StreamId> streams);
  void SendAssignment(const Member& holder);
  v1::CheckpointOrder BeginCheckpoint();
  void BeginDrain(bool patient);
  // Each of these three is a part of DetectFailures().
  void ReplaceCutOffHost();
  void BlameBrokenCollective();
  void GiveUpOnHosts();
  // Evicts a worker for a fault of its host, which becomes the last choice for a rank.
  void Reject(const Member& member, const std::string& how, bool lasting);
  // Fences a worker, and ends the generation if it holds a rank. Invalidates `member`.
  // `outcome` is the run's if that is one failure too many.
  void Evict(const Member& member, v1::Cause cause, const std::string& how,
             v1::Outcome outcome = v1::OUTCOME_FAILED);
  void CountFailure(const std::string& what, v1::Outcome outcome = v1::OUTCOME_FAILED);
  // Ends the run, once the survivors have saved what they can. No generation begins meanwhile.
  void GiveUp(v1::Outcome outcome, const std::string& message);
  v1::Outcome OutcomeOfLastingFaults() const;

  Hold hold() const;
  bool HoldWantsCheckpoint() const;
  bool NeedsCheckpoint() const;
  v1::TimeUse UseOfTime() const;
  v1::State StateForOperators() const;
  std::string DescribeWait() const;  // Why the ranks are not filled, if there is more to say.
  void SaveTo(v1::RunState& state) const;
  v1::RunState State() const;

  const v1::JobSpec& spec() const { return job_.spec(); }
  bool ranks_have_state() const {
    return phase_ == RunPhase::kIdle || phase_ == RunPhase::kStepping;
  }
  // True if a committed checkpoint has the state at the step log's position.
  bool position_saved() const { return checkpoints_.saved_step() == steps_.position(); }
  bool idle_and_saved() const { return phase_ == RunPhase::kIdle && position_saved(); }

  v1::ResolvedJob job_;  // Only an intervention or a rollback changes it.
  const std::string run_id_;
  const std::string run_dir_;
  const std::string storage_mark_;
  const Timeouts timeouts_;
  const absl::Duration linger_;
  const bool one_host_;
  RunClock clock_;

  // Each of these parts restores its own share of the record, and writes it back.
  Membership members_;
  StepLog steps_;
  Guard guard_;
  CheckpointTracker checkpoints_;
  RecoveryState recovery_;
  OperatorRequests requests_;
  EventLog events_;
  Survivors survivors_;
  TimeLedger time_;

  // These parts start afresh with each generation, and with each coordinator.
  GenerationState generation_;
  Rendezvous rendezvous_;
  FailureDetector detector_;

  // These start afresh with each coordinator.
  Outbox outbox_;
  UpdateNorms update_norms_;
  CheckpointSchedule schedule_;
  HostFaults hosts_;
  PartitionFinder partitions_;
  bool storage_open_;
  bool storage_usable_ = true;    // By the coordinator, as far as it knows.
  bool checking_damage_ = false;  // No generation begins until the answer.
  bool job_has_run_;  // True once some hosts have computed a step of the job as it is now.
  int64_t checkup_number_ = 1;      // It rises when earlier answers no longer count.
  std::string reported_partition_;  // The message of the last such event, while it lasts.
  std::string split_groups_;        // The warning about the last generation's placement, if any.

  struct RescueUnderWay {
    std::string folder;
    int writers = 0;
    std::map<StreamId, int> awaited;  // The number of each writer that has yet to report.
  };
  RescueUnderWay rescue_;
  bool copies_compared_ = true;  // Since the last report of a survivor.
  int bad_copies_ = 0;           // Since the ranks were last ready.
  absl::Time waiting_since_;     // For workers. `faults.shrink_after` counts from here.
  absl::Time too_few_until_;  // The last time in that wait at which the run could not have gone on.
  // Set once the ranks could be filled, but only with a group split that more workers would mend.
  std::optional<absl::Time> placement_deadline_;

  struct Ending {
    v1::Outcome outcome;
    std::string message;
  };
  std::optional<Ending> giving_up_;  // Not stored, so the next coordinator tries once more.

  RunPhase phase_ = RunPhase::kWaitingForWorkers;
  std::optional<v1::Finish> finish_;  // Set in kEnded, and stored.
  absl::Time last_progress_;          // `faults.step_timeout` counts from here.
  // A drain saves the state before signalled processes exit. It runs beside the phase.
  std::optional<absl::Time> drain_deadline_;
  bool signalled_ = false;  // True if the coordinator itself is one of those processes.
  std::optional<v1::Finish> exit_;

  Effects effects_;
  v1::RunState assembled_;  // Scratch for Advance(), kept to reuse its memory.
  ChangeDetector stored_state_;
  ChangeDetector stored_membership_;
  ChangeDetector stored_checkpoints_;
};

}  // namespace lockstep
