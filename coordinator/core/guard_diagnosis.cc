// The part of Guard that finds out why a step is suspicious, under `guard.action: protect`.
#include <algorithm>
#include <cmath>

#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "base/status_macros.h"
#include "coordinator/core/decide.h"
#include "coordinator/core/guard.h"
#include "coordinator/core/health.h"
#include "coordinator/core/outliers.h"
#include "job/job_spec.h"

namespace lockstep {
namespace {

// No ordinary batch has a gradient norm so many times the usual one, on sound weights and devices.
constexpr double kGrossNorm = 100;

}  // namespace

absl::Status Guard::Protect(Votes votes, Ruling& ruling) {
  if (order().rotation() == 0) *inquiry().mutable_row() = Propose(votes);
  const bool spike = inquiry().row().outlier() || inquiry().drifted();
  const bool suspicious = spike || FollowsWildUpdate(inquiry().row());
  const bool tried = suspicious || IsSampled(order().step()) || !inquiry().trials().empty();
  if (tried && IsDeterministic(job_.spec()) && !DevicesAreSound(votes, ruling))
    return absl::OkStatus();

  if (WantsProbe(inquiry().row())) {
    ComputeAgain(0);
    return absl::OkStatus();
  }
  if (suspicious && !inquiry().cleared()) return OrderControl(ruling);
  if (spike) {
    AcceptNewLevel(ruling);
  } else {
    Conclude(inquiry().row(), ruling);
  }
  return absl::OkStatus();
}

// The devices -------------------------------------------------------------------------------------

// Returns true only after a round at home whose result is right.
bool Guard::DevicesAreSound(Votes votes, Ruling& ruling) {
  v1::Trial& trial = *inquiry().add_trials();
  trial.set_rotation(order().rotation());
  for (const Member* holder : members_.holders()) {
    v1::Trial::Opinion& opinion = *trial.add_opinions();
    opinion.set_worker(holder->identity.incarnation());
    *opinion.mutable_result() = votes[*holder->rank].local();
  }

  const auto [kind, rotation, suspects] = Weigh(inquiry().trials(), members_.layout());
  const auto holds_rank = [&](const Suspect& one) { return HoldsRank(one); };
  const auto seated = std::ranges::find_if(suspects, holds_rank);
  const auto replaced = std::ranges::find_if_not(suspects, holds_rank);
  if (kind == Weighing::kComputeAgain) {
    ComputeAgain(rotation);
  } else if (kind == Weighing::kFaulty) {
    Convict(suspects.front(), ruling);
  } else if (kind != Weighing::kSound && members_.layout().data() == 1 &&
             replaced != suspects.end() && !inquiry().row().outlier()) {
    // With that worker the step was far off, and with another in its place it is not.
    Convict(*replaced, ruling);
  } else if (kind == Weighing::kSplit) {
    AskStandbyOrPause(NamesOf(suspects) + " get different results for the same work",
                      seated != suspects.end() ? *seated : suspects.front(), ruling);
  } else if (kind == Weighing::kSpread) {
    Pause(NamesOf(suspects) +
              " have results that cannot be repeated. Each works on the others' output, so any may "
              "be at fault. Replace these workers, and then run `lockstep resume`.",
          ruling);
  }
  if (kind != Weighing::kSound) return false;

  state_.set_verified_step(order().step());
  if (!suspects.empty() && (state_.findings().step() != order().step() ||
                            state_.findings().diagnosis() == v1::DIAGNOSIS_NONE)) {
    Report(v1::DIAGNOSIS_GLITCH,
           absl::StrCat("a glitch of ", NamesOf(suspects),
                        ", whose result was wrong once. The run goes on with the right one."),
           ruling, suspects.front().rank);
  }
  return true;
}

bool Guard::HoldsRank(const Suspect& one) const {
  return members_.holders()[one.rank]->identity.incarnation() == one.worker;
}

bool Guard::SameWorkersAsLastTrial() const {
  const auto& trials = state_.inquiry().trials();
  for (int rank = 0; rank < members_.world_size() && !trials.empty(); ++rank) {
    if (!HoldsRank({trials.rbegin()->opinions(rank).worker(), rank})) return false;
  }
  return true;
}

void Guard::Convict(const Suspect& suspect, Ruling& ruling) {
  Report(v1::DIAGNOSIS_FAULTY_DEVICE,
         absl::StrCat("a faulty device in ", NamesOf({&suspect, 1}),
                      ", whose results cannot be repeated. That worker is fenced."),
         ruling, suspect.rank);
  ruling.action = Ruling::kFence;
  ruling.worker = suspect.worker;
  // A fault that shows no spike may have been at work since the replicas last checked each other.
  const int64_t checked = std::max(verified_step(), order().step() - spec().replay_every_steps());
  if (!state_.findings().suspicious() && checked < steps_.position()) ruling.sound_step = checked;
  ForgetTrials();
}

void Guard::AskStandbyOrPause(const std::string& doubt, const Suspect& to_replace, Ruling& ruling) {
  const Member* asked_for = members_.FindByIncarnation(benched());
  const bool has_answered = benched() != 0 && (asked_for == nullptr || !asked_for->rank);
  if (has_answered || members_.CountAvailable() <= members_.world_size()) {
    return Pause(doubt +
                     ", and nobody else can be asked. Start one more worker or replace these, and "
                     "then run `lockstep resume`.",
                 ruling);
  }
  inquiry().set_benched(to_replace.worker);
  ComputeAgain(0);
  ruling.action = Ruling::kAskStandby;
  ruling.findings.push_back({.message = absl::StrCat("step ", order().step(), ": ", doubt,
                                                     ". A standby is asked to compute it.")});
}

void Guard::Pause(const std::string& message, Ruling& ruling) {
  state_.set_undecided(
      absl::StrCat("the guard has paused the run at step ", order().step(), ": ", message));
  ruling.findings.push_back({v1::DIAGNOSIS_UNDECIDED, state_.undecided()});
  ruling.action = Ruling::kPause;
  ForgetTrials();
}

// The data and the weights ------------------------------------------------------------------------

absl::Status Guard::OrderControl(Ruling& ruling) {
  if (inquiry().drifted()) {
    ASSIGN_OR_RETURN(const auto best, steps_.reader()(trend().best_step()));
    inquiry().set_control_batch(BatchOf(best.value_or(steps_.head())));
  } else if (!window_->updates().empty()) {
    inquiry().set_control_batch(ControlUpdate().batch);
  } else {
    // No batch is known to be ordinary, so nothing more can be found out.
    Conclude(inquiry().row(), ruling);
    return absl::OkStatus();
  }
  inquiry().set_purpose(v1::StepOrder::PURPOSE_CONTROL);
  inquiry().set_rotation(0);
  return absl::OkStatus();
}

// A harmful update spares its own batch the most, so this is the one before.
const Window::Update& Guard::ControlUpdate() const {
  return window_->updates()[std::max(window_->FirstHarmful(spec().patience()) - 1, 0)];
}

bool Guard::ControlLossIsHigh(double loss) const {
  if (!std::isfinite(loss)) return true;
  if (!state_.inquiry().drifted() && FollowsWildUpdate(state_.inquiry().row()))
    return loss > ControlUpdate().loss;
  if (state_.inquiry().drifted() || !window_->ready()) return HasRunAway(loss, trend());
  // Against the batch's own earlier loss, the noise from batch to batch drops out.
  return window_->loss().DeviationsAbove(loss) > spec().sigma() ||
         loss - ControlUpdate().loss > spec().sigma() / 2 * window_->loss_noise();
}

void Guard::ReviewControl(Votes votes, Ruling& ruling) {
  // A control tells nothing of the result of a worker that has gone since.
  if (!SameWorkersAsLastTrial()) return ComputeAgain(0);
  const Tally control(votes);
  const std::string step = absl::StrCat("It has ", DescribeSuspicion(inquiry().row()));
  const std::string batch = absl::StrCat("the ordinary batch ", inquiry().control_batch());
  const std::string evidence =
      absl::StrFormat("%s, and %s now has %.4f", step, batch, control.loss());
  if (ControlLossIsHigh(control.loss())) return BlameWeights(evidence, ruling);

  const bool overflowed = control.Reason() != v1::SKIP_REASON_NONE;
  // In fp16 the loss scale explains an overflow.
  const bool scale_too_high = overflowed && job_.spec().precision() == v1::PRECISION_FP16;
  const bool gross =
      overflowed ? !scale_too_high
                 : !inquiry().drifted() && Window::LogOf(control.grad_norm()) >
                                               window_->log_norm().mean + std::log(kGrossNorm);
  if (gross) {
    const std::string also = absl::StrCat(step, ", and the gradient of ", batch, " is far off too");
    const bool second_opinion =
        members_.layout().data() > 1 ||
        (members_.world_size() == 1 && benched() != 0 && !HoldsRank({benched(), 0}));
    if (second_opinion || !IsDeterministic(job_.spec())) return BlameWeights(also, ruling);
    const auto size = [](const v1::Vote& vote) {
      return std::isnan(vote.local().squared_norm()) ? INFINITY : vote.local().squared_norm();
    };
    const auto rank = static_cast<int>(std::ranges::max_element(votes, {}, size) - votes.begin());
    const Suspect largest = {members_.holders()[rank]->identity.incarnation(), rank};
    AskStandbyOrPause(
        absl::StrCat(NamesOf({&largest, 1}), " has a gradient that is far off even for ", batch,
                     ". Its device or the weights are at fault"),
        largest, ruling);
  } else if (scale_too_high && IsOverflow(inquiry().row().decision().reason()) &&
             !steps_.scaler().CanFall(order().loss_scale())) {
    Conclude(inquiry().row(), ruling);
  } else if (inquiry().row().outlier() || inquiry().drifted()) {
    BlameData(evidence, ruling);
  } else {
    ClearWeights();  // The wild update has done no harm.
  }
}

void Guard::BlameData(const std::string& evidence, Ruling& ruling) {
  const bool lasting = inquiry().drifted() || trend().outliers() >= spec().patience();
  const std::string consequence = !lasting
                                      ? absl::StrCat("The step is skipped, and `lockstep explain ",
                                                     order().step(), "` names its rows.")
                                  : inquiry().row().decision().apply()
                                      ? "The change has lasted, so it is taken as the new level."
                                      : "That has lasted, so the step counts as an overflow.";
  Report(v1::DIAGNOSIS_DATA,
         absl::StrCat("the data of batch ", inquiry().row().batch(), ". ", evidence, ". ",
                      consequence),
         ruling);
  if (!lasting) return Conclude(SkippedAsSpike(inquiry().row(), steps_.head()), ruling);
  ClearWeights();
}

// The control round has overwritten the step's gradients, so it is computed once more.
void Guard::ClearWeights() {
  inquiry().set_cleared(true);
  ComputeAgain(0);
}

void Guard::AcceptNewLevel(Ruling& ruling) {
  v1::StepRecord row = inquiry().row();
  row.set_begins_window(row.decision().apply());
  Conclude(std::move(row), ruling);
}

void Guard::BlameWeights(const std::string& evidence, Ruling& ruling) {
  Report(v1::DIAGNOSIS_WEIGHTS, absl::StrCat("damaged weights. ", evidence, "."), ruling);
  const bool crept = inquiry().drifted() || HasRunAway(trend().level(), trend());
  ruling.sound_step = (crept ? trend().best_step()
                             : window_->updates()[window_->FirstHarmful(spec().patience())].step) -
                      1;
  if (state_.rollbacks() >= spec().max_rollbacks()) {
    ruling.action = Ruling::kGiveUp;
    return Conclude(SkippedAsSpike(inquiry().row(), steps_.head()), ruling);
  }
  ruling.action = Ruling::kRollBack;
  state_.set_rollbacks(state_.rollbacks() + 1);
  state_.clear_findings();
}

void Guard::Report(v1::Diagnosis diagnosis, const std::string& message, Ruling& ruling,
                   std::optional<int> rank) {
  v1::Findings& findings = *state_.mutable_findings();
  if (findings.step() != order().step()) findings.Clear();
  findings.set_step(order().step());
  findings.set_diagnosis(diagnosis);
  ruling.findings.push_back(
      {diagnosis, absl::StrCat("diagnosis of step ", order().step(), ": ", message), rank});
}

std::string Guard::NamesOf(std::span<const Suspect> suspects) const {
  constexpr size_t kMostNamed = 8;
  std::vector<std::string> names;
  for (const Suspect& suspect : suspects.first(std::min(kMostNamed, suspects.size()))) {
    const Member* member = members_.FindByIncarnation(suspect.worker);
    names.push_back(member != nullptr
                        ? Member{.identity = member->identity, .rank = suspect.rank}.Name()
                        : absl::StrCat("the former worker of rank ", suspect.rank));
  }
  if (suspects.size() > kMostNamed)
    names.push_back(absl::StrCat(suspects.size() - kMostNamed, " more"));
  return absl::StrJoin(names, " and ");
}

}  // namespace lockstep
