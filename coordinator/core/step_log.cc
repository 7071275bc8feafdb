#include "coordinator/core/step_log.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "base/status_macros.h"
#include "coordinator/core/decide.h"
#include "coordinator/core/totals.h"
#include "job/batch_order.h"
#include "job/job_spec.h"
#include "job/layout.h"

namespace lockstep {
namespace {

bool RepeatsRecord(const Tally& tally, const v1::StepRecord& recorded) {
  return tally.Reason() == v1::SKIP_REASON_NONE && tally.loss() == recorded.loss() &&
         tally.grad_norm() == recorded.grad_norm() && tally.tokens == recorded.tokens();
}

// Rounding grows over many steps in 16 bits, so this catches only a replay that has gone astray.
bool NearlyRepeatsRecord(const Tally& tally, const v1::StepRecord& recorded) {
  constexpr double kTolerance = 0.05;
  return tally.Reason() == v1::SKIP_REASON_NONE && tally.tokens == recorded.tokens() &&
         std::abs(tally.loss() - recorded.loss()) <= kTolerance * std::max(recorded.loss(), 1.0);
}

// Lists the log's share of the cursor, for restoring and for saving.
void CopyStepFields(const v1::Cursor& from, v1::Cursor& to) {
  if (from.has_at()) *to.mutable_at() = from.at();
  if (from.has_expected()) *to.mutable_expected() = from.expected();
  if (from.has_decision()) *to.mutable_decision() = from.decision();
  if (from.has_order()) *to.mutable_order() = from.order();
  if (from.has_gpu_choices()) *to.mutable_gpu_choices() = from.gpu_choices();
  to.set_started(from.started());
  to.set_rounded(from.rounded());
}

}  // namespace

StepLog::StepLog(const v1::ResolvedJob& job, std::vector<std::string> tensor_names, StepReader read,
                 const v1::RunState& stored, absl::Time wall_time)
    : job_(job),
      tensor_names_(std::move(tensor_names)),
      read_(std::move(read)),
      head_(stored.has_head() ? stored.head() : BeforeFirstStep(scaler())),
      gpu_choices_(stored.gpu_choices()),
      passed_over_(stored.passed_over()),
      counted_step_(stored.has_counted_step() ? stored.counted_step() : stored.totals().steps()),
      rounded_step_(stored.rounded_step()),
      rows_doubted_(stored.rows_doubted()),
      round_opened_(wall_time) {
  CopyStepFields(stored.cursor(), cursor_);
  CopyStepTotals(stored.totals(), totals_);
  if (stored.has_validation()) validation_ = stored.validation();
}

void StepLog::SaveTo(v1::RunState& state) const {
  *state.mutable_head() = head_;
  CopyStepFields(cursor_, *state.mutable_cursor());
  CopyStepTotals(totals_, *state.mutable_totals());
  *state.mutable_passed_over() = passed_over_;
  state.set_counted_step(counted_step_);
  state.set_rounded_step(rounded_step_);
  state.set_rows_doubted(rows_doubted_);
  if (validation_) *state.mutable_validation() = *validation_;
  if (gpu_choices_.ByteSizeLong() > 0) *state.mutable_gpu_choices() = gpu_choices_;
}

void StepLog::Adopt(const v1::Checkpoint& checkpoint) { head_ = RowOf(checkpoint); }

absl::Status StepLog::BeginGeneration(const std::optional<v1::Checkpoint>& checkpoint) {
  cursor_.Clear();
  // A checkpoint from before or during a rounded replay does not lead to just the recorded steps.
  cursor_.set_rounded((checkpoint ? checkpoint->step() : 0) < rounded_step_);
  if (!checkpoint) return MoveTo(BeforeFirstStep(scaler()));
  ASSIGN_OR_RETURN(const std::optional<v1::StepRecord> row, Row(checkpoint->step()));
  return MoveTo(row.value_or(RowOf(*checkpoint)));
}

absl::StatusOr<std::optional<v1::StepRecord>> StepLog::Row(int64_t step) const {
  if (step < 1 || step > head_.decision().step()) return std::nullopt;
  ASSIGN_OR_RETURN(std::optional<v1::StepRecord> row, read_(step));
  // The head of a run that has just adopted a checkpoint is no row, and has no loss.
  if (!row && step == head_.decision().step() && head_.has_trend()) row = head_;
  if (row && validation().step() == step) AddValidation(validation(), *row);
  return row;
}

absl::Status StepLog::RollBack(int64_t step, const v1::CheckpointList& checkpoints,
                               Writes& writes) {
  ASSIGN_OR_RETURN(std::optional<v1::StepRecord> row, Row(step));
  const auto saved = std::ranges::find(checkpoints.checkpoints(), step, &v1::Checkpoint::step);
  if (!row && saved != checkpoints.checkpoints().end()) row = RowOf(*saved);
  if (!row && step > 0) return MissingStep(step);
  v1::StepRecord head = row.value_or(BeforeFirstStep(scaler()));
  *head.mutable_scaler() = scaler().AfterRollback(head.scaler(), head_.scaler());
  head_ = std::move(head);

  writes.supersede_from = std::min(step + 1, writes.supersede_from.value_or(step + 1));
  if (validation().step() > step) validation_.reset();
  counted_step_ = std::min(counted_step_, step);
  rounded_step_ = std::min(rounded_step_, step);
  totals_.set_applied_step(std::min(applied_step(), step));
  cursor_.Clear();
  return MoveTo(head_);
}

v1::BatchRange StepLog::PassOver(std::optional<int64_t> last, int64_t count) {
  const int64_t used = LastBatchUsed(job_, head_);
  const auto later = std::ranges::remove_if(
      passed_over_, [&](const v1::BatchRange& range) { return range.first() > used; });
  passed_over_.erase(later.begin(), later.end());
  v1::BatchRange range;
  range.set_first(used + 1);
  range.set_last(
      last.value_or(count > 0 ? BatchAfter(used, count, spec_.data().skip(), {}) : used));
  return range.first() <= range.last() ? *passed_over_.Add() = range : v1::BatchRange();
}

void StepLog::SetScaler(const v1::ScalerState& state) {
  *head_.mutable_scaler() = state;
  if (position() == head_.decision().step()) *cursor_.mutable_at()->mutable_scaler() = state;
}

void StepLog::BeginHealedGeneration() {
  cursor_.clear_decision();
  cursor_.clear_order();
  cursor_.clear_started();
  cursor_.clear_gpu_choices();
}

void StepLog::MarkStarted(const v1::Ready& ready) {
  cursor_.set_started(true);
  if (ready.has_gpu_choices()) *cursor_.mutable_gpu_choices() = ready.gpu_choices();
}

const v1::Order& StepLog::OrderCheckpoint(const v1::CheckpointOrder& checkpoint) {
  cursor_.mutable_order()->set_round(last_decision().round());
  *cursor_.mutable_order()->mutable_checkpoint() = checkpoint;
  return cursor_.order();
}

const v1::Order& StepLog::OrderRound(const v1::StepOrder& round, absl::Time wall_time) {
  round_opened_ = wall_time;
  cursor_.mutable_order()->set_round(last_decision().round());
  *cursor_.mutable_order()->mutable_next() = round;
  return cursor_.order();
}

void StepLog::AttachCheckpoint(const v1::CheckpointOrder& checkpoint) {
  *cursor_.mutable_decision()->mutable_checkpoint() = checkpoint;
}

void StepLog::AttachRound(const v1::StepOrder& round) {
  *cursor_.mutable_decision()->mutable_next() = round;
}

absl::StatusOr<Verdict> StepLog::Settle(std::span<const v1::Vote> votes,
                                        std::optional<v1::StepRecord> row, int replicas,
                                        absl::Time wall_time, Writes& writes) {
  const v1::StepOrder round = *open_round();
  Verdict verdict = StepPostponed();
  if (round.validate()) {
    verdict = SettleValidation(votes, writes);
  } else if (catching_up()) {
    verdict = SettleReplay(Tally(votes), replicas, writes);
  } else if (row) {
    row->set_seconds(absl::ToDoubleSeconds(wall_time - round_opened_));
    verdict = SettleNewStep(*row, writes);
  }
  if (!std::holds_alternative<StepPostponed>(verdict)) round_opened_ = wall_time;

  *cursor_.mutable_decision() = ToDecision(verdict, round.step());
  cursor_.mutable_decision()->set_round(round.round());
  cursor_.clear_order();
  // After every verdict but a replay, the ranks stand at the head.
  RETURN_IF_ERROR(
      MoveTo(std::holds_alternative<StepReplayed>(verdict) ? cursor_.expected() : head_));
  if (!catching_up()) rows_doubted_ = false;

  // A settled round binds the run to the choices of the ranks that computed it.
  if (cursor_.has_gpu_choices()) gpu_choices_ = cursor_.gpu_choices();
  if (last_decision().apply()) {
    totals_.set_applied_step(last_decision().step());
    totals_.set_applied_unix_micros(absl::ToUnixMicros(wall_time));
  }
  return verdict;
}

Verdict StepLog::SettleValidation(std::span<const v1::Vote> votes, Writes& writes) {
  const Tally tally(votes);
  v1::Validation& validation = validation_.emplace();
  validation.set_step(position());
  validation.set_loss(tally.loss());
  validation.set_tokens(tally.tokens);
  AddSourceLosses(job_, votes, validation);
  writes.validation = validation;
  return Validated{validation};
}

Verdict StepLog::SettleNewStep(const v1::StepRecord& step, Writes& writes) {
  const bool first_time = step.decision().step() > counted_step_;
  if (first_time) {
    counted_step_ = step.decision().step();
    CountStep(step, totals_);
  }
  writes.step = head_ = step;
  return StepDecided{step.decision(), first_time};
}

Verdict StepLog::SettleReplay(const Tally& tally, int replicas, Writes& writes) {
  const v1::StepRecord& recorded = cursor_.expected();
  if (recorded.data() != replicas && MayHaveReplicas(spec_.parallel(), recorded.data()))
    cursor_.set_rounded(true);
  if (rounded()) rounded_step_ = std::max(rounded_step_, head_.decision().step());
  const bool tolerant = rounded() && !rows_doubted_;
  if (tolerant ? NearlyRepeatsRecord(tally, recorded) : RepeatsRecord(tally, recorded)) {
    totals_.set_redone(totals_.redone() + 1);
    return StepReplayed{recorded.decision()};
  }
  const ReplayMismatched mismatch = {.step = position() + 1,
                                     .last_superseded = head_.decision().step()};
  writes.supersede_from = mismatch.step;
  if (validation_ && validation_->step() > position()) validation_.reset();
  // The head goes back, but the loss scaler does not: an older scale may be one that overflowed.
  const v1::ScalerState newest = head_.scaler();
  head_ = at();
  *head_.mutable_scaler() = newest;
  return mismatch;
}

absl::Status StepLog::MoveTo(v1::StepRecord step) {
  cursor_.clear_expected();
  while (step.decision().step() < head_.decision().step()) {
    ASSIGN_OR_RETURN(std::optional<v1::StepRecord> next, read_(step.decision().step() + 1));
    if (!next) return MissingStep(step.decision().step() + 1);
    if (next->decision().apply()) {
      *cursor_.mutable_expected() = *std::move(next);
      break;
    }
    step = *std::move(next);
  }
  *cursor_.mutable_at() = catching_up() ? step : head_;
  // The cursor is stored with every step, and nothing reads these lists from it.
  cursor_.mutable_at()->clear_origins();
  cursor_.mutable_at()->clear_largest();
  cursor_.mutable_at()->clear_units();
  cursor_.mutable_at()->clear_validation_sources();
  cursor_.mutable_at()->clear_sample_losses();
  return absl::OkStatus();
}

int64_t StepLog::updates_behind() const {
  return head_.decision().adam_count() - at().decision().adam_count();
}

int StepLog::best_replicas() const {
  return ReplicasOrAll(spec_.parallel(), cursor_.expected().data());
}

const v1::StepOrder* StepLog::open_round() const {
  if (cursor_.decision().has_next()) return &cursor_.decision().next();
  return cursor_.order().has_next() ? &cursor_.order().next() : nullptr;
}

bool StepLog::ValidationDue() const {
  const int64_t period = spec_.validation().every_steps();
  const bool validated = validation_ && validation_->step() == position();
  if (!HasValidation(spec_) || catching_up() || validated) return false;
  return position() >= spec_.steps() || (period > 0 && position() > 0 && position() % period == 0);
}

v1::StepOrder StepLog::NextRound() const {
  v1::StepOrder order;
  order.set_round(last_decision().round() + 1);
  if (ValidationDue()) {
    order.set_step(position());
    order.set_validate(true);
    order.set_validation_batches(spec_.validation().batches());
    return order;
  }
  order.set_step(position() + 1);
  order.set_loss_scale(catching_up() ? cursor_.expected().decision().loss_scale()
                                     : head_.scaler().scale());
  order.set_batch(
      catching_up() ? BatchOf(cursor_.expected())
                    : BatchAfter(LastBatchUsed(job_, head_), 1, spec_.data().skip(), passed_over_));
  *order.mutable_blend() = job_.blend();
  // An audit also precedes each planned checkpoint, which would otherwise preserve a corruption.
  const auto due = [&](int64_t period) { return period > 0 && order.step() % period == 0; };
  const int64_t period = spec_.audit().every_steps();
  order.set_audit(period > 0 &&
                  (due(period) || due(spec_.checkpoint().every_steps()) ||
                   due(spec_.checkpoint().keep_every_steps()) || order.step() == spec_.steps()));
  // A drill that flips a bit under ZeRO is audited at once, because the next step's all-gather
  // would overwrite the bit or spread it to every copy.
  for (const v1::Drill& drill : spec_.inject()) {
    if (drill.value() == v1::Drill::VALUE_FLIP && drill.step() == order.step() &&
        spec_.parallel().zero() > 0)
      order.set_audit(true);
  }
  return order;
}

}  // namespace lockstep
