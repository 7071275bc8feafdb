// The history of decided steps, and the place of the current ranks in it.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "coordinator/core/decide.h"
#include "coordinator/core/effects.h"
#include "coordinator/core/scaler.h"
#include "coordinator/core/verdict.h"

namespace lockstep {

// Reads the row of one step from the record, which has all writes but those of the current batch.
using StepReader = std::function<absl::StatusOr<v1::StepRecord>(int64_t step)>;

// The log has two places. The head is the newest step in the history. It goes back only when a
// replay differs from the record. The position is the step whose state the ranks have, and the
// record stores it in a message called Cursor.
//
//   loaded checkpoint  <=  position  <=  head
//                          at(), and one further on, cursor_.expected()
//
// The two are equal until a recovery loads a checkpoint. The ranks then catch up: they replay the
// recorded updates until the position has reached the head again.
//
// A round is one order to compute and the votes that answer it. It is a new step, a replayed step
// or a validation. Rounds count from 1 in each generation, so that a repeated vote can be told from
// a vote on a step that was ordered twice.
class StepLog {
 public:
  // Restores the log from `stored`. `spec` must outlive the log. `tensor_names` gives the name of
  // each tensor id that votes use.
  StepLog(const v1::JobSpec& spec, std::vector<std::string> tensor_names, StepReader read,
          const v1::RunState& stored, absl::Time wall_time);

  // Writes the head, the last validation, the GPU choices, the totals of steps, and all of the
  // cursor but its checkpoints.
  void SaveTo(v1::RunState& state) const;

  // Begins the history at a checkpoint, for a run that has lost its record.
  void Adopt(const v1::Checkpoint& checkpoint);

  // Moves the position to the checkpoint that a new generation loads, or with none to step 0.
  absl::Status BeginGeneration(const std::optional<v1::Checkpoint>& checkpoint);
  // The same for a generation that heals. The position stays.
  void BeginHealedGeneration();
  // Records that all ranks have loaded their state. `ready` is the message of rank 0.
  void MarkStarted(const v1::Ready& ready);

  // An audit has failed. The next catch-up keeps only the rows that it repeats to the bit.
  void DoubtRows() { rows_doubted_ = true; }

  // Idle ranks are told what to do with an Order. Each call adds to the Order and returns it.
  const v1::Order& OrderCheckpoint(const v1::CheckpointOrder& checkpoint);
  const v1::Order& OrderNextRound(absl::Time wall_time);

  // Closes the open round, moves the position, and adds the changes of the history to `writes`.
  // Requires one vote from each rank, in rank order. Fails if the record cannot be read.
  absl::StatusOr<Verdict> Settle(std::span<const v1::Vote> votes, int replicas,
                                 absl::Time wall_time, Writes& writes);

  // After Settle(), orders travel with the decision, which saves each step a round trip.
  void AttachCheckpoint(const v1::CheckpointOrder& checkpoint);
  void AttachNextRound();

  const v1::StepRecord& head() const { return head_; }
  // The row of the step at the position. A recorded skip changed no weight, so catch-up moves the
  // position past it without a round.
  const v1::StepRecord& at() const { return cursor_.at(); }
  int64_t position() const { return at().decision().step(); }

  // Whether all ranks of this generation have loaded their state.
  bool started() const { return cursor_.started(); }
  bool catching_up() const { return cursor_.has_expected(); }
  int64_t updates_behind() const;
  // The replicas on which the next step would best be computed. That is all of the job's, but in
  // catch-up as many as the step had, since only those repeat it to the bit.
  int best_replicas() const;
  // Whether catch-up has had to replay a step on other replicas, and so is exact only to rounding.
  bool rounded() const { return cursor_.rounded(); }
  // True once the job's last step and the validation after it are settled.
  bool all_steps_done() const { return position() >= spec_.steps() && !ValidationDue(); }
  bool diverged() const { return !catching_up() && scaler_.Diverged(head_.scaler()); }
  // The highest step that has ever been decided, even if it was superseded since.
  int64_t steps_ever_decided() const { return totals_.steps(); }

  // Returns null if no round is open.
  const v1::StepOrder* open_round() const;
  // These two are kept, and stored, so that a worker that missed one can be sent it again.
  // last_order() is null unless an Order has followed the last decision.
  const v1::Decision& last_decision() const { return cursor_.decision(); }
  const v1::Order* last_order() const { return cursor_.has_order() ? &cursor_.order() : nullptr; }

  // What the ranks that computed the last step on GPUs chose for the job's `auto` keys.
  const v1::GpuChoices& gpu_choices() const { return gpu_choices_; }
  const std::vector<std::string>& tensor_names() const { return tensor_names_; }

 private:
  bool ValidationDue() const;
  v1::StepOrder NextRound() const;

  // Settle() calls one of these. Only a new step is decided: a replay repeats the recorded
  // decision.
  Verdict SettleValidation(const Tally& tally, Writes& writes);
  Verdict SettleNewStep(const v1::StepRecord& step, Writes& writes);
  Verdict SettleReplay(const Tally& tally, int replicas, Writes& writes);

  // Puts the position at `step`, and then past any recorded skips that follow it.
  absl::Status MoveTo(v1::StepRecord step);
  void AddToTotals(const v1::StepRecord& step);

  const v1::JobSpec& spec_;
  const Scaler scaler_;
  const std::vector<std::string> tensor_names_;
  const StepReader read_;

  v1::StepRecord head_;
  v1::Cursor cursor_;  // Its checkpoint fields stay empty. CheckpointTracker has those.
  v1::Totals totals_;  // Only the totals of steps are set.
  std::optional<v1::Validation> validation_;
  v1::GpuChoices gpu_choices_;
  int64_t rounded_step_;
  bool rows_doubted_;
  absl::Time round_opened_;  // In wall time. A step's `seconds` count from here.
};

}  // namespace lockstep
