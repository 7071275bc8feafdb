#include "coordinator/core/outliers.h"

#include <cmath>

#include "absl/strings/str_format.h"

namespace lockstep {

bool IsOutlier(const v1::GuardSpec& guard, const Scaler& scaler, const Window& window,
               const v1::StepRecord& row) {
  const v1::Decision& decision = row.decision();
  if (guard.action() == v1::GuardSpec::ACTION_OFF || decision.reason() == v1::SKIP_REASON_NO_TOKENS)
    return false;
  if (decision.reason() == v1::SKIP_REASON_NONFINITE_LOSS) return true;
  if (!decision.apply() && !scaler.CanFall(decision.loss_scale())) return true;
  if (!window.ready())
    return guard.action() == v1::GuardSpec::ACTION_PROTECT && decision.apply() &&
           window.Dwarfs(row.grad_norm());
  return window.loss().DeviationsAbove(row.loss()) > guard.sigma() ||
         (decision.apply() &&
          window.log_norm().DeviationsAbove(Window::LogOf(row.grad_norm())) > guard.sigma());
}

std::string DescribeOutlier(const v1::GuardSpec& guard, const Window& window,
                            const v1::StepRecord& row) {
  if (window.ready() && window.loss().DeviationsAbove(row.loss()) > guard.sigma()) {
    return absl::StrFormat("a loss of %.4f, %.1f deviations above the usual %.4f", row.loss(),
                           window.loss().DeviationsAbove(row.loss()), window.loss().mean);
  }
  if (!row.decision().apply()) return "a gradient that is not finite, at a scale that cannot fall";
  return absl::StrFormat("a gradient norm of %.4g, where %.4g is usual", row.grad_norm(),
                         std::exp(window.log_norm().mean));
}

v1::StepRecord SkippedAsSpike(v1::StepRecord row, const v1::StepRecord& before) {
  const v1::Decision proposed = row.decision();
  v1::Decision& decision = *row.mutable_decision();
  decision.Clear();
  decision.set_step(proposed.step());
  decision.set_reason(v1::SKIP_REASON_SPIKE);
  decision.set_loss_scale(proposed.loss_scale());
  decision.set_learning_rate(proposed.learning_rate());
  decision.set_adam_count(before.decision().adam_count());
  *row.mutable_scaler() = before.scaler();
  return row;
}

}  // namespace lockstep
