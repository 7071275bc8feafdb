#include "coordinator/core/endings.h"

#include <algorithm>
#include <cmath>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_replace.h"
#include "coordinator/core/decide.h"
#include "coordinator/core/health.h"

namespace lockstep {
namespace {

std::string QuotedForShell(const std::string& word) {
  const auto plain = [](char letter) {
    return absl::ascii_isalnum(letter) || absl::StrContains("/._-", letter);
  };
  if (std::ranges::all_of(word, plain)) return word;
  return absl::StrCat("'", absl::StrReplaceAll(word, {{"'", "'\\''"}}), "'");
}

// Returns a sentence with a rollback command. `flags` follow its --run-dir.
std::string RollbackSentence(std::string_view purpose, int64_t step, const std::string& run_dir,
                             std::string_view flags) {
  return absl::StrCat(" To ", purpose, ", run `lockstep rollback ", step, " --run-dir ",
                      QuotedForShell(run_dir), " ", flags, "`, and start the run again.");
}

// Half of the rate from a little before the run's best loss. A run that has not learnt for long has
// shown no such rate, and gets the default one at most.
double SaferRate(double rate, const StepLog& steps) {
  constexpr int64_t kStepsBefore = 32;
  const int64_t step = steps.head().trend().best_step() - kStepsBefore;
  const std::optional<v1::StepRecord> row = steps.reader()(step).value_or(std::nullopt);
  if (step < kStepsBefore || !row) return std::min(rate / 10, 3e-4);
  return std::min(rate / 3, row->decision().learning_rate() / 2);
}

// Whether the last gradient overflowed at a scale above 1 that the job keeps from falling.
bool IsHeldTooHigh(const StepLog& steps) {
  const v1::Decision& last = steps.head().decision();
  return IsOverflow(last.reason()) && last.loss_scale() > 1 &&
         !steps.scaler().CanFall(last.loss_scale());
}

}  // namespace

std::string ReasonNotDone(const v1::JobSpec& spec, const StepLog& steps) {
  if (spec.steps() == 0) return "";  // `--evaluate` takes no step.
  const v1::StepRecord& last = steps.head();
  if (last.decision().adam_count() == 0) {
    const v1::SkipReason reason = last.decision().reason();
    const bool fp16 = spec.precision() == v1::PRECISION_FP16;
    return absl::StrCat(
        "not done: all ", last.decision().step(),
        " steps were skipped, so nothing was trained. The last was ", DescribeSkip(last),
        reason == v1::SKIP_REASON_NO_TOKENS ? ". Raise steps or batch.global."
        : !fp16                             ? ". Check the model's weights."
        : IsHeldTooHigh(steps) ? ". Raise steps, and lower the loss scale or let it fall."
        : IsOverflow(reason)   ? ". Raise steps, so that the loss scale has time to fall."
                               : ". Try precision bf16, with a new --run-dir.");
  }
  const v1::Validation& validation = steps.validation();
  if (!std::isfinite(last.trend().loss()))
    return absl::StrCat("not done: the loss is not finite at the end, in step ",
                        last.decision().step(), ".");
  if (validation.step() == last.decision().step() && validation.tokens() > 0 &&
      !std::isfinite(validation.loss()))
    return "not done: the validation loss of the final weights is not finite.";
  return "";
}

std::string WarningAtTheEnd(const StepLog& steps) {
  const v1::StepRecord& last = steps.head();
  const v1::Trend& trend = last.trend();
  if (IsFarAboveBest(trend.level(), trend) ||
      (last.outlier() && last.decision().apply() && IsFarAboveBest(last.loss(), trend))) {
    return absl::StrFormat(
        ". Warning: the loss ends at %.4f, far above its best of %.4f around step %d. Unless the "
        "data has changed, the run has diverged.",
        std::max(trend.level(), trend.loss()), trend.best(), trend.best_step());
  }
  if (!HasWildUpdate(last.decision().step(), steps.reader()).value_or(false)) return "";
  return ". Warning: the last update was far larger than the one before, and may have damaged the "
         "weights.";
}

bool HasWarning(const std::string& last_line) {
  return absl::StrContains(last_line, ". Warning: ");
}

std::string DescribeCompletion(const v1::JobSpec& spec, const v1::StepRecord& last) {
  if (spec.steps() == 0) return "done";
  const v1::Decision& decision = last.decision();
  return absl::StrCat("done: ", decision.step(), " steps, ",
                      decision.step() - decision.adam_count(), " skipped");
}

std::string DescribeDivergence(const v1::JobSpec& spec, const StepLog& steps,
                               const std::string& run_dir) {
  const v1::StepRecord& last = steps.head();
  std::string advice = spec.precision() == v1::PRECISION_FP16
                           ? ". Try precision bf16, or a lower optimizer.lr."
                           : ". Try a lower optimizer.lr, and check the weights.";
  if (IsHeldTooHigh(steps)) {
    advice = "." + RollbackSentence("let the scale fall",
                                    last.decision().step() - last.scaler().stuck_skips(), run_dir,
                                    "--set loss_scale.policy=dynamic --set loss_scale.min=1");
  }
  return absl::StrCat("diverged at step ", last.decision().step(), ": ",
                      last.scaler().stuck_skips(),
                      " steps in a row were skipped at a loss scale of ", last.scaler().scale(),
                      ", which cannot fall. The last was ", DescribeSkip(last), advice);
}

std::string AdviseRollback(const v1::JobSpec& spec, const StepLog& steps, int64_t step,
                           const std::string& run_dir) {
  const v1::OptimizerSpec& optimizer = spec.optimizer();
  const double rate = SaferRate(optimizer.lr(), steps);
  std::string flags = absl::StrFormat("--set optimizer.lr=%.2g", rate);
  if (optimizer.min_lr() > rate / 2)
    absl::StrAppendFormat(&flags, " --set optimizer.min_lr=%.2g", rate / 10);
  return RollbackSentence("go on with a lower learning rate", step, run_dir, flags);
}

}  // namespace lockstep
