#include "coordinator/core/course.h"

#include <set>
#include <utility>

#include "base/status_macros.h"
#include "coordinator/core/decide.h"
#include "models/parameter_table.h"

namespace lockstep {
namespace {

bool Repeats(const v1::StepRecord& step, const v1::StepRecord& recorded) {
  return step.decision().apply() && step.loss() == recorded.loss() &&
         step.grad_norm() == recorded.grad_norm() && step.tokens() == recorded.tokens();
}

}  // namespace

v1::StepRecord StandingAt(const v1::Checkpoint& checkpoint) {
  v1::StepRecord step;
  step.mutable_decision()->set_step(checkpoint.step());
  step.mutable_decision()->set_adam_count(checkpoint.adam_count());
  *step.mutable_scaler() = checkpoint.scaler();
  return step;
}

Course::Course(const v1::ResolvedJob& job, v1::RunState& state, StepReader read)
    : spec_(job.spec()),
      scaler_(spec_.loss_scale(), spec_.precision()),
      state_(state),
      read_(std::move(read)) {
  for (const Parameter& parameter : LogicalParameters(job.model()))
    tensors_.push_back(parameter.name);
  if (!state_.has_head()) *state_.mutable_head() = BeforeFirstStep(scaler_);
}

absl::Status Course::BeginAt(const std::optional<v1::Checkpoint>& checkpoint) {
  state_.clear_cursor();
  state_.mutable_cursor()->set_saved_step(checkpoint ? checkpoint->step() : 0);
  return MoveTo(checkpoint ? StandingAt(*checkpoint) : BeforeFirstStep(scaler_));
}

absl::Status Course::MoveTo(v1::StepRecord step) {
  v1::Cursor& cursor = *state_.mutable_cursor();
  cursor.clear_expected();
  while (step.decision().step() < state_.head().decision().step()) {
    ASSIGN_OR_RETURN(v1::StepRecord next, read_(step.decision().step() + 1));
    if (next.decision().apply()) {
      *cursor.mutable_expected() = std::move(next);
      break;
    }
    step = std::move(next);
  }
  *cursor.mutable_at() = catching_up() ? step : state_.head();
  cursor.mutable_at()->clear_origins();
  cursor.mutable_at()->clear_largest();
  return absl::OkStatus();
}

bool Course::validation_due() const {
  const int64_t period = spec_.validation().every_steps();
  if (spec_.data().validation().empty() || catching_up() ||
      (state_.has_validation() && state_.validation().step() == position()))
    return false;
  return position() >= spec_.steps() || (period > 0 && position() > 0 && position() % period == 0);
}

int64_t Course::updates_behind() const {
  return state_.head().decision().adam_count() - state_.cursor().at().decision().adam_count();
}

const v1::StepOrder* Course::open() const {
  const v1::Cursor& cursor = state_.cursor();
  if (cursor.decision().has_next()) return &cursor.decision().next();
  return cursor.order().has_next() ? &cursor.order().next() : nullptr;
}

v1::StepOrder Course::Next() const {
  const v1::Cursor& cursor = state_.cursor();
  v1::StepOrder order;
  order.set_round(cursor.decision().round() + 1);
  if (validation_due()) {
    order.set_step(position());
    order.set_validate(true);
    return order;
  }
  order.set_step(position() + 1);
  order.set_loss_scale(catching_up() ? cursor.expected().decision().loss_scale()
                                     : state_.head().scaler().scale());
  // Also just before a planned checkpoint, which would otherwise keep a corruption for good.
  const auto due = [&](int64_t period) { return period > 0 && order.step() % period == 0; };
  const int64_t period = spec_.audit().every_steps();
  order.set_audit(period > 0 && (due(period) || due(spec_.checkpoint().every_steps()) ||
                                 order.step() == spec_.steps()));
  // Under ZeRO the next step's gather would overwrite a flipped bit, or spread it to every copy.
  for (const v1::Drill& drill : spec_.inject()) {
    if (drill.value() == v1::Drill::VALUE_FLIP && drill.step() == order.step() &&
        spec_.parallel().zero() > 0)
      order.set_audit(true);
  }
  return order;
}

absl::StatusOr<Course::Verdict> Course::Settle(std::span<const v1::Vote> votes, double seconds,
                                               Writes& writes) {
  v1::Cursor& cursor = *state_.mutable_cursor();
  const int64_t round = open()->round();
  v1::StepRecord step = Decide(spec_, scaler_, cursor.at(), votes);
  Verdict verdict = Verdict::kNew;
  if (open()->validate()) {
    verdict = Verdict::kValidated;
    v1::Validation& validation = writes.validation.emplace();
    validation.set_step(position());
    validation.set_loss(step.loss());
    validation.set_tokens(step.tokens());
    *state_.mutable_validation() = validation;
    cursor.clear_decision();
    cursor.mutable_decision()->set_step(position());
    step = cursor.at();
  } else if (!catching_up()) {
    step.set_seconds(seconds);
    if (step.decision().apply()) AddLargest(votes, tensors_, step);
    Count(step);
    writes.step = *state_.mutable_head() = step;
    *cursor.mutable_decision() = step.decision();
  } else if (Repeats(step, cursor.expected())) {
    verdict = Verdict::kRedone;
    state_.mutable_totals()->set_redone(state_.totals().redone() + 1);
    step = cursor.expected();
    *cursor.mutable_decision() = step.decision();
  } else {
    verdict = Verdict::kMismatch;
    writes.supersede_from = position() + 1;
    if (state_.validation().step() > position()) state_.clear_validation();
    cursor.clear_decision();
    cursor.mutable_decision()->set_step(position() + 1);
    step = cursor.at();
    *step.mutable_scaler() = state_.head().scaler();  // The scaler never goes back.
    *state_.mutable_head() = step;
  }
  cursor.mutable_decision()->set_round(round);
  cursor.clear_order();
  RETURN_IF_ERROR(MoveTo(std::move(step)));
  return verdict;
}

void Course::Count(const v1::StepRecord& step) {
  v1::Totals& totals = *state_.mutable_totals();
  if (step.decision().step() <= totals.steps()) return;
  state_.clear_failures();
  totals.set_steps(step.decision().step());
  totals.set_tokens(totals.tokens() + step.tokens());
  if (step.decision().apply()) return totals.set_applied(totals.applied() + 1);
  ++(*totals.mutable_skipped())[step.decision().reason()];
  std::set<int> ranks;
  for (const v1::Origin& origin : step.origins()) ranks.insert(origin.rank());
  for (const int rank : ranks) ++(*totals.mutable_origins())[rank];
}

}  // namespace lockstep
