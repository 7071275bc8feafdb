// The part of Guard that every step passes through.
#include "coordinator/core/guard.h"

#include <algorithm>
#include <cmath>

#include "absl/strings/str_format.h"
#include "base/status_macros.h"
#include "coordinator/core/decide.h"
#include "coordinator/core/drills.h"
#include "coordinator/core/health.h"
#include "coordinator/core/outliers.h"
#include "coordinator/core/probes.h"
#include "job/batch_order.h"
#include "job/job_spec.h"

namespace lockstep {

using Spec = v1::GuardSpec;

Guard::Guard(const v1::ResolvedJob& job, const Membership& members, const StepLog& steps,
             const v1::RunState& stored)
    : job_(job),
      members_(members),
      steps_(steps),
      state_(stored.guard()),
      readings_(stored.readings()),
      suspicious_steps_(stored.totals().suspicious()) {}

void Guard::SaveTo(v1::RunState& state) const {
  *state.mutable_guard() = state_;
  *state.mutable_readings() = readings_;
  state.mutable_totals()->set_suspicious(suspicious_steps_);
}

void Guard::Reset() {
  state_.clear_inquiry();
  window_.reset();
}

void Guard::OnUpdateMeasured(int64_t step, double norm) {
  measured_step_ = step;
  readings_.set_update_norm(norm);
}

void Guard::OnRolledBack(int64_t step, bool by_guard) {
  state_.set_rolled_back_to(step);
  measured_step_ = 0;
  state_.set_verified_step(std::min(verified_step(), step));
  if (by_guard) return;
  state_.clear_findings();
  state_.clear_rollbacks();
}

bool Guard::IsSampled(int64_t step) const {
  return spec().action() == Spec::ACTION_PROTECT && IsDeterministic(job_.spec()) &&
         spec().replay_every_steps() > 0 && step % spec().replay_every_steps() == 0;
}

v1::Trend Guard::trend() const {
  return HasOwnSamples(job_, steps_.position()) ? steps_.head().trend() : v1::Trend();
}

v1::StepOrder Guard::Complete(v1::StepOrder order) {
  if (order.validate()) return order;
  AddDrills(job_.spec(), members_, *state_.mutable_drills(), order);
  // The weights then come out of the replay a little different, and would seem to disagree.
  if (steps_.catching_up() && steps_.rounded() && inquiring()) ForgetTrials();
  if (steps_.catching_up()) return order;

  const bool watches = spec().action() != Spec::ACTION_OFF;
  const int64_t period = spec().probe_every_steps();
  order.set_sample_losses(watches);
  order.set_probe(watches && (inquiring() || IsSampled(order.step()) ||
                              (period > 0 && order.step() % period == 0)));
  if (!inquiring()) return order;
  if (inquiry().replicas() != members_.layout().data()) ForgetTrials();
  order.set_audit(false);
  order.set_purpose(inquiry().purpose());
  order.set_rotation(inquiry().rotation());
  if (inquiry().retries() > 0) order.set_loss_scale(inquiry().scaler().scale());
  if (order.purpose() == v1::StepOrder::PURPOSE_CONTROL) order.set_batch(inquiry().control_batch());
  return order;
}

absl::StatusOr<Ruling> Guard::Review(Votes votes) {
  if (!window_) {
    ASSIGN_OR_RETURN(window_, Window::Read(job_, steps_.reader(), steps_.position()));
  }
  window_->SetUpdateNorm(measured_step_, readings_.update_norm());
  v1::DrillState& drills = *state_.mutable_drills();
  drills.set_computed_step(std::max(drills.computed_step(), order().step()));
  inquiry().set_replicas(members_.layout().data());

  Ruling ruling;
  if (order().purpose() == v1::StepOrder::PURPOSE_CONTROL) {
    ReviewControl(votes, ruling);
  } else if (spec().action() == Spec::ACTION_PROTECT) {
    RETURN_IF_ERROR(Protect(votes, ruling));
  } else {
    Watch(Propose(votes), ruling);
  }
  return ruling;
}

// Returns the row that the votes of a round at home would give without the guard, and marks it.
v1::StepRecord Guard::Propose(Votes votes) {
  v1::StepRecord previous = steps_.at();
  if (inquiry().retries() > 0) *previous.mutable_scaler() = inquiry().scaler();
  v1::StepRecord row = Decide(job_.spec(), steps_.scaler(), previous, votes);
  row.set_batch(order().batch());
  row.set_data(members_.layout().data());
  row.set_retries(inquiry().retries());
  if (row.decision().apply()) AddLargestNorms(votes, steps_.tensor_names(), row);
  AddProbes(votes, row);

  row.set_outlier(IsOutlier(spec(), steps_.scaler(), *window_, row));
  const v1::Trend after = TrendAfter(trend(), row);
  inquiry().set_drifted(spec().action() == Spec::ACTION_PROTECT && !row.outlier() &&
                        row.decision().apply() && HasRunAway(after.level(), after) &&
                        HasRunAway(row.loss(), after));
  v1::Findings& findings = *state_.mutable_findings();
  const bool suspicious = row.outlier() || inquiry().drifted() || FollowsWildUpdate(row);
  if (findings.step() != order().step() && (suspicious || findings.step() < order().step())) {
    findings.Clear();
    findings.set_step(order().step());
  }
  if (suspicious && !findings.suspicious()) {
    findings.set_suspicious(true);
    ++suspicious_steps_;
  }
  if (findings.step() != order().step() || !findings.suspicious()) return row;
  for (const v1::Vote& vote : votes) row.mutable_sample_losses()->MergeFrom(vote.sample_losses());
  row.mutable_sample_losses()->Truncate(std::min(row.sample_losses_size(), kMostSamplesExplained));
  return row;
}

bool Guard::FollowsWildUpdate(const v1::StepRecord& row) const {
  return spec().action() == Spec::ACTION_PROTECT &&
         window_->LastIsWildFor(row.decision().learning_rate()) &&
         window_->updates().back().step == steps_.position();
}

// Continues "step 7 has ...".
std::string Guard::DescribeSuspicion(const v1::StepRecord& row) const {
  if (!std::isfinite(row.loss())) return "a loss that is not finite";
  if (!row.outlier() && !state_.inquiry().drifted()) {
    return absl::StrFormat("a loss of %.4f, after an update that was far larger than usual",
                           row.loss());
  }
  if (!row.outlier()) {
    return absl::StrFormat("a loss of %.4f, which has crept far above the %.4f around step %d",
                           row.loss(), trend().best(), trend().best_step());
  }
  return DescribeOutlier(spec(), *window_, row);
}

// The first forward overflow of a stretch is probed, so that its unit can be named.
bool Guard::WantsProbe(const v1::StepRecord& row) const {
  return row.decision().reason() == v1::SKIP_REASON_NONFINITE_LOSS && !order().probe() &&
         spec().action() != Spec::ACTION_OFF && std::isfinite(trend().loss());
}

void Guard::Watch(v1::StepRecord row, Ruling& ruling) {
  if (WantsProbe(row)) return ComputeAgain(0);
  if (row.outlier() && row.decision().apply())
    row.set_begins_window(trend().outliers() >= spec().patience());
  // A skip at a scale that cannot fall, and a loss that is not finite, have lines of their own.
  const bool spike = row.decision().apply() ||
                     (std::isfinite(row.loss()) && steps_.scaler().CanFall(order().loss_scale()));
  if (row.outlier() && spike && trend().outliers() == 0) {
    ruling.findings.push_back(
        {.message = absl::StrCat("step ", order().step(), " is suspicious: it has ",
                                 DescribeSuspicion(row), ". See `lockstep explain ", order().step(),
                                 "`, or set guard.action to protect.")});
  }
  Conclude(std::move(row), ruling);
}

bool Guard::Retries(const v1::StepRecord& row) {
  const Scaler scaler = steps_.scaler();
  const double scale = row.decision().loss_scale();
  if (job_.spec().loss_scale().on_overflow() != v1::LossScaleSpec::OVERFLOW_RETRY ||
      !IsOverflow(row.decision().reason()) || !scaler.CanFall(scale))
    return false;
  // A policy may forgive an overflow, but the same scale would only overflow again.
  v1::ScalerState lower = row.scaler();
  if (lower.scale() == scale) {
    lower.set_hysteresis(1);
    lower = scaler.AfterOverflow(lower);
  }
  *inquiry().mutable_scaler() = lower;
  inquiry().set_retries(inquiry().retries() + 1);
  ForgetTrials();
  return true;
}

// Decides the step, unless it is to be retried.
void Guard::Conclude(v1::StepRecord row, Ruling& ruling) {
  if (Retries(row)) return;
  // No scale has helped, so the scale was not the cause, and falls only as after any skip.
  if (row.retries() > 0 && IsOverflow(row.decision().reason()))
    *row.mutable_scaler() = steps_.scaler().AfterOverflow(steps_.head().scaler());
  if (const v1::Findings& findings = state_.findings(); findings.step() == order().step()) {
    row.set_suspicious(findings.suspicious());
    row.set_diagnosis(findings.diagnosis());
    state_.clear_findings();
  }
  Kick(job_.spec(), *state_.mutable_drills(), *row.mutable_decision());
  *row.mutable_trend() = TrendAfter(trend(), row);
  ReadProbes(row, job_.spec().precision(), readings_);
  window_->Add(row);
  state_.clear_inquiry();
  ruling.row = std::move(row);
}

void Guard::ComputeAgain(int rotation) {
  inquiry().set_purpose(v1::StepOrder::PURPOSE_REPEAT);
  inquiry().set_rotation(rotation);
}

void Guard::ForgetTrials() {
  inquiry().clear_trials();
  inquiry().clear_benched();
  ComputeAgain(0);
}

}  // namespace lockstep
