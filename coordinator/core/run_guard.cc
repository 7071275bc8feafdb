// The part of Run that carries out the guard's rulings, and says honestly how a run has ended.
#include <algorithm>

#include "absl/strings/str_cat.h"
#include "coordinator/core/endings.h"
#include "coordinator/core/health.h"
#include "coordinator/core/interventions.h"
#include "coordinator/core/retention.h"
#include "coordinator/core/run.h"

namespace lockstep {

bool Run::CarryOut(const Ruling& ruling, const v1::StepOrder& round) {
  for (const Finding& finding : ruling.findings) events_.AddFinding(finding, round.step());
  const int64_t head = steps_.head().decision().step();
  switch (ruling.action) {
    case Ruling::kGoOn:
      return true;
    case Ruling::kPause:
      requests_.pause = true;
      return true;
    case Ruling::kAskStandby:
      BecomeWaitingForWorkers(v1::CAUSE_SECOND_OPINION);
      return false;
    case Ruling::kFence:
      FenceFaultyWorker(ruling.worker);
      // The steps since are computed again on the batches that they had.
      if (ruling.sound_step &&
          RollBack(std::max(*ruling.sound_step, EarliestStep()), /*by_guard=*/true))
        events_.AddRollback("the guard", head, {});
      return false;
    case Ruling::kRollBack: {
      const int64_t last_batch = steps_.NextRound().batch();
      if (!RollBack(ReachableStep(*ruling.sound_step), /*by_guard=*/true)) return false;
      const v1::BatchRange passed_over = steps_.PassOver(last_batch);
      NoteShiftedBatches();
      events_.AddRollback("the guard", head, passed_over);
      return false;
    }
    case Ruling::kGiveUp:
      GiveUpOnWeights(*ruling.sound_step);
      return false;
  }
  return false;
}

// The worker may have lost its rank to a standby, or may be dead already.
void Run::FenceFaultyWorker(uint64_t incarnation) {
  if (const Member* member = members_.FindByIncarnation(incarnation)) {
    members_.Suspect(member->identity.host());
    SetAside(member->identity.host());
    Evict(*member, v1::CAUSE_FAULTY_DEVICE, "computes results that cannot be repeated");
  }
  if (ranks_have_state()) BecomeWaitingForWorkers(v1::CAUSE_FAULTY_DEVICE);
}

// The checkpoints from after the damage go, so that the newest one is healthy.
void Run::GiveUpOnWeights(int64_t sound_step) {
  const int64_t step = std::max(ReachableStep(sound_step), guard_.rolled_back_to());
  checkpoints_.CutShort();
  checkpoints_.Supersede(step + 1, effects_);
  BecomeEnded(v1::OUTCOME_DIVERGED,
              absl::StrCat("diverged at step ", steps_.position(),
                           ": the weights are damaged after ", spec().guard().max_rollbacks(),
                           " rollbacks (guard.max_rollbacks), most likely by a learning rate that "
                           "is too high.",
                           AdviseRollback(spec(), steps_, step, run_dir_)));
}

int64_t Run::EarliestStep() const {
  return EarliestRollback(job_, State(), checkpoints_.committed());
}

// With no checkpoint that early, a healthy later one is better than a replay from step 1.
int64_t Run::ReachableStep(int64_t step) const {
  const std::vector<int64_t> whole = checkpoints_.WholeSteps();
  if (whole.empty() || whole.front() <= step) return step;
  const bool healthy = whole.front() < steps_.position() &&
                       IsHealthy(whole.front(), steps_.reader()).value_or(false);
  return healthy ? whole.front() : std::max(step, EarliestStep());
}

bool Run::RollBack(int64_t step, bool by_guard) {
  if (phase_ == RunPhase::kEnded) return false;
  if (step < steps_.head().decision().step()) {
    if (phase_ != RunPhase::kWaitingForWorkers) BecomeWaitingForWorkers(v1::CAUSE_ROLLBACK);
    if (const absl::Status status =
            steps_.RollBack(step, checkpoints_.committed(), effects_.writes);
        !status.ok()) {
      EndOnError(status);
      return false;
    }
    if (recovery_.cause() != v1::CAUSE_FAULTY_DEVICE) recovery_.Begin(v1::CAUSE_ROLLBACK);
    survivors_.Distrust("");
    checkpoints_.CutShort();
    checkpoints_.Unlist(step + 1);  // They may be all that is whole. See FinishLoading().
  } else if (by_guard && ranks_have_state()) {
    BecomeWaitingForWorkers(v1::CAUSE_ROLLBACK);
  }
  guard_.Reset();
  guard_.OnRolledBack(step, by_guard);
  return true;
}

bool Run::HasJustRolledBack() const {
  return guard_.rolled_back_to() == steps_.head().decision().step() &&
         CountOf(v1::Event::KIND_ROLLBACK, State().totals()) > 0;
}

void Run::NoteShiftedBatches() {
  if (job_.batches_shifted()) return;
  job_.set_batches_shifted(true);
  StoreJob();
}

void Run::Complete() {
  if (const std::string why = ReasonNotDone(spec(), steps_); !why.empty())
    return BecomeEnded(v1::OUTCOME_DIVERGED, why + AdviseGoingBack());
  const std::string warning = WarningAtTheEnd(steps_);
  BecomeEnded(v1::OUTCOME_DONE, DescribeCompletion(spec(), steps_.head()) +
                                    (warning.empty() ? "" : warning + AdviseGoingBack()));
}

std::string Run::AdviseGoingBack() const {
  if (steps_.head().decision().adam_count() == 0) return "";
  const std::optional<int64_t> healthy =
      NewestHealthy(checkpoints_.WholeSteps(), steps_.reader()).value_or(std::nullopt);
  const int64_t best = std::max(steps_.head().trend().best_step() - 1, EarliestStep());
  return AdviseRollback(spec(), steps_, healthy.value_or(best), run_dir_);
}

}  // namespace lockstep
