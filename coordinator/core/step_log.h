// The history of decided steps, and the place of the current ranks in it.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "coordinator/core/decide.h"
#include "coordinator/core/effects.h"
#include "coordinator/core/rows.h"
#include "coordinator/core/scaler.h"
#include "coordinator/core/verdict.h"

namespace lockstep {

// The log has two places. The head is the newest step in the history. It goes back only in a
// rollback, or when a replay differs from the record. The position is the step whose state the
// ranks have, and the record stores it in a message called Cursor.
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
  // Restores the log from `stored`. `job` must outlive the log. `tensor_names` gives the name of
  // each tensor id that votes use. `read` has all writes but those of the current batch.
  StepLog(const v1::ResolvedJob& job, std::vector<std::string> tensor_names, StepReader read,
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

  // Takes the head back to `step`, with that step's scaler. Requires that no ranks hold a later
  // state.
  absl::Status RollBack(int64_t step, const v1::CheckpointList& checkpoints, Writes& writes);
  // Passes over the batches after the head's, up to `last` or else so many, in place of any that
  // earlier rollbacks passed over. Returns the range, or an empty message.
  v1::BatchRange PassOver(std::optional<int64_t> last, int64_t count = 0);
  // Requires that no round is open on a new step.
  void SetScaler(const v1::ScalerState& state);

  // Returns the order for the next round, to which the guard may add.
  v1::StepOrder NextRound() const;

  // Idle ranks are told what to do with an Order. Each call adds to the Order and returns it.
  const v1::Order& OrderCheckpoint(const v1::CheckpointOrder& checkpoint);
  const v1::Order& OrderRound(const v1::StepOrder& round, absl::Time wall_time);

  // Closes the open round, moves the position, and adds the changes of the history to `writes`.
  // Requires one vote from each rank, in rank order. Fails if the record cannot be read.
  // For a new step, `row` is the guard's decision, if it has made one.
  absl::StatusOr<Verdict> Settle(std::span<const v1::Vote> votes, std::optional<v1::StepRecord> row,
                                 int replicas, absl::Time wall_time, Writes& writes);

  // After Settle(), orders travel with the decision, which saves each step a round trip.
  void AttachCheckpoint(const v1::CheckpointOrder& checkpoint);
  void AttachRound(const v1::StepOrder& round);

  const v1::StepRecord& head() const { return head_; }
  // The row of the step at the position. A recorded skip changed no weight, so catch-up moves the
  // position past it without a round.
  const v1::StepRecord& at() const { return cursor_.at(); }
  int64_t position() const { return at().decision().step(); }

  Scaler scaler() const { return {spec_.loss_scale(), spec_.precision()}; }
  // Reads the history as it is now, with the writes of the current batch.
  StepReader reader() const {
    return [this](int64_t step) { return Row(step); };
  }
  // The last one. Its step is 0 if there is none.
  const v1::Validation& validation() const {
    return validation_ ? *validation_ : v1::Validation::default_instance();
  }
  // The step of the last update that the ranks have applied, new or replayed.
  int64_t applied_step() const { return totals_.applied_step(); }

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
  bool diverged() const { return !catching_up() && scaler().Diverged(head_.scaler()); }
  // The highest step that has ever been decided, even if it was superseded since.
  int64_t steps_ever_decided() const { return totals_.steps(); }

  // Returns null if no round is open.
  const v1::StepOrder* open_round() const;
  bool open_round_is_new_step() const { return !open_round()->validate() && !catching_up(); }
  // These two are kept, and stored, so that a worker that missed one can be sent it again.
  // last_order() is null unless an Order has followed the last decision.
  const v1::Decision& last_decision() const { return cursor_.decision(); }
  const v1::Order* last_order() const { return cursor_.has_order() ? &cursor_.order() : nullptr; }

  // What the ranks that computed the last step on GPUs chose for the job's `auto` keys.
  const v1::GpuChoices& gpu_choices() const { return gpu_choices_; }
  const std::vector<std::string>& tensor_names() const { return tensor_names_; }

 private:
  bool ValidationDue() const;
  absl::StatusOr<std::optional<v1::StepRecord>> Row(int64_t step) const;

  // Settle() calls one of these. Only a new step is decided: a replay repeats the recorded
  // decision.
  Verdict SettleValidation(std::span<const v1::Vote> votes, Writes& writes);
  Verdict SettleNewStep(const v1::StepRecord& step, Writes& writes);
  Verdict SettleReplay(const Tally& tally, int replicas, Writes& writes);

  // Puts the position at `step`, and then past any recorded skips that follow it.
  absl::Status MoveTo(v1::StepRecord step);

  const v1::ResolvedJob& job_;
  const v1::JobSpec& spec_ = job_.spec();
  const std::vector<std::string> tensor_names_;
  const StepReader read_;

  v1::StepRecord head_;
  v1::Cursor cursor_;  // Its checkpoint fields stay empty. CheckpointTracker has those.
  v1::Totals totals_;  // Only the totals of steps are set.
  std::optional<v1::Validation> validation_;
  v1::GpuChoices gpu_choices_;
  google::protobuf::RepeatedPtrField<v1::BatchRange> passed_over_;
  int64_t counted_step_;  // Later steps count in the totals.
  int64_t rounded_step_;
  bool rows_doubted_;
  absl::Time round_opened_;  // In wall time. A step's `seconds` count from here.
};

}  // namespace lockstep
