// Tracks the run's checkpoints. It touches no file: the ranks write the shards, and manifests and
// deletions are effects.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "coordinator/core/effects.h"
#include "job/layout.h"

namespace lockstep {

// A checkpoint is pending from the moment that it is ordered. Each rank writes a shard and reports
// it, and then the coordinator writes the manifest. If all that succeeds, the checkpoint is
// committed, and otherwise it is abandoned. Only committed checkpoints are ever loaded.
class CheckpointTracker {
 public:
  struct Failure {
    std::string name;
    absl::Status status;
    std::map<int, v1::ShardReport> reports;  // By rank.
  };

  // Restores the tracker from `committed` and `stored`. `root` is the folder that holds the
  // checkpoints.
  CheckpointTracker(const v1::ResolvedJob& job, std::string run_id, std::string root,
                    v1::CheckpointList committed, const v1::RunState& stored);

  // Writes the checkpoint fields of the cursor and of the totals.
  void SaveTo(v1::RunState& state) const;
  const v1::CheckpointList& committed() const { return committed_; }

  std::string FolderOf(const std::string& name) const { return root_ + "/" + name; }

  void SetJob(const v1::ResolvedJob& job);

  // Commits a checkpoint that an earlier run wrote.
  void Adopt(const v1::Checkpoint& checkpoint, Effects& effects);

  // Returns the newest checkpoint that is not known to be damaged, or nothing if the run has none.
  // If all are damaged, that is the job's error: a run never silently starts again from step 1.
  absl::StatusOr<std::optional<v1::Checkpoint>> ChooseToLoad() const;
  bool HasWholeBefore(int64_t step) const;
  // The mark is not stored, so that a restart tries a repaired checkpoint again. A damaged
  // checkpoint is deleted only when another of its step or a later one is committed.
  void MarkDamaged(const std::string& name, const std::string& why) { damage_[name] = why; }
  // Counts a complaint that the coordinator could not confirm. Its own view may be the wrong one,
  // so the second has the checkpoint passed over, but never the last. Returns true if it has.
  bool Dispute(const std::string& name, const std::string& why);

  void BeginGeneration(const std::optional<v1::Checkpoint>& loaded);
  // The same for a generation that heals. It owes the run any checkpoint that was cut short.
  void BeginHealedGeneration();
  void EndGeneration();
  // Forgets the pending checkpoints. The next prune deletes what was written of them.
  void CutShort();

  // Begins a checkpoint of the state after the step `at`, and returns the order for the ranks.
  v1::CheckpointOrder Begin(const v1::StepRecord& at, uint64_t generation);

  // Counts a writer's report once. With the last one's it asks for the manifest, or returns the
  // failure if one could not write its shard. The writers are the ranks, unless this is a rescue.
  std::optional<Failure> AddShard(Axis writer, const v1::ShardReport& report, uint64_t generation,
                                  const v1::GpuChoices& gpu_choices, Effects& effects);

  // Returns the failure of a pending checkpoint whose manifest was not written. If `error` is a
  // host's and names a shard, that shard's writer is reported as having failed.
  Failure FailureOfCommit(const std::string& name, const absl::Status& error) const;

  // Both require that `name` is pending, and both prune the folders that are no longer needed.
  // The checkpoints of the steps in `retained` stay, beside the newest `checkpoint.keep`.
  void Commit(const std::string& name, absl::Time wall_time, const std::set<int64_t>& retained,
              Effects& effects);
  void Abandon(const std::string& name, Effects& effects);
  // Prunes as a commit does, after a change in what is to be retained.
  void Trim(const std::set<int64_t>& retained, Effects& effects);

  // Returns the steps of the committed checkpoints that are not known to be damaged, and `more`,
  // in rising order.
  std::vector<int64_t> WholeSteps(std::optional<int64_t> more = std::nullopt) const;

  // Drops the committed checkpoints of `step` and later, which no longer fit the history.
  void Supersede(int64_t step, Effects& effects);
  // The same in two halves. The folders stay until the second, or until any other prune.
  void Unlist(int64_t step);
  void PruneUnlisted(uint64_t generation, Effects& effects);

  // Idle ranks wait for their checkpoint, so one that fails is tried again, with a growing pause.
  // The failure is remembered until the ranks have moved on to another state.
  void BackOff(std::string failure, absl::Time now);
  void ForgetFailure() { retry_.failure.clear(); }
  bool MayRetry(absl::Time now) const { return now >= retry_.not_before; }
  const std::string& last_failure() const { return retry_.failure; }  // Empty if there is none.

  // The step of the checkpoint that the state was loaded from, or of the last committed since.
  int64_t saved_step() const { return saved_step_; }
  // True from when a checkpoint is cut short until another is begun, or the ranks load one.
  bool owed() const { return owed_; }
  bool any_pending() const { return !pending_.empty(); }
  // Returns null if no such checkpoint is pending.
  const v1::Checkpoint* FindPending(const std::string& name) const;
  bool IsWriting(int64_t step) const;
  // Returns one of `ranks` that has not reported its shard of a pending newest checkpoint.
  std::optional<int> RankStillWriting(int ranks) const;

 private:
  struct Retry {
    std::string failure;
    absl::Time not_before = absl::InfinitePast();
    absl::Duration pause = absl::Seconds(1);
  };

  bool newest_is_pending() const { return FindPending(last_ordered_.name()) != nullptr; }
  void AddToCommitted(const v1::Checkpoint& added, const std::set<int64_t>& retained,
                      Effects& effects);
  void ReplaceCommitted(const std::vector<v1::Checkpoint>& kept, Effects& effects);
  void PruneOthers(Effects& effects);

  v1::ResolvedJob job_;  // As a manifest has it.
  const std::string run_id_;
  const std::string root_;

  // These are stored.
  v1::CheckpointList committed_;
  std::vector<v1::Checkpoint> pending_;  // The oldest is first.
  v1::Checkpoint last_ordered_;          // In this generation. Its number is 0 if there is none.
  int64_t saved_step_;
  int64_t last_commit_step_;
  int64_t last_commit_unix_micros_;

  // These are not. Ranks repeat their last report to a new coordinator.
  std::map<std::string, std::map<int, v1::ShardReport>> reports_;  // By name, and then by rank.
  std::map<std::string, std::string> damage_;                      // The reason, by name.
  std::set<std::string> disputed_;
  std::vector<std::string> unfinished_;  // Ordered and never committed, since the last prune.
  Retry retry_;
  bool owed_ = false;
};

}  // namespace lockstep
