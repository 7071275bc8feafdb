#include "coordinator/core/window.h"

#include <algorithm>
#include <cmath>

#include "base/status_macros.h"

namespace lockstep {
namespace {

bool IsOrdinaryUpdate(const v1::StepRecord& row) {
  return row.decision().apply() && (!row.outlier() || row.begins_window());
}

Window::Update UpdateOf(const v1::StepRecord& row) {
  return {.step = row.decision().step(),
          .batch = BatchOf(row),
          .loss = row.loss(),
          .log_norm = Window::LogOf(row.grad_norm()),
          .update_norm = row.update_norm()};
}

}  // namespace

// A norm of 0 must not make the mean infinite.
double Window::LogOf(double norm) { return std::log(std::max(norm, 1e-30)); }

absl::StatusOr<Window> Window::Read(const v1::ResolvedJob& job, const StepReader& read,
                                    int64_t step) {
  Window window(job.spec().guard().window());
  for (; step > 0 && HasOwnSamples(job, step) && std::ssize(window.updates_) < window.size_;
       --step) {
    ASSIGN_OR_RETURN(const std::optional<v1::StepRecord> row, read(step));
    if (!row) break;
    if (IsOrdinaryUpdate(*row)) window.updates_.push_front(UpdateOf(*row));
    if (row->begins_window()) break;
  }
  return window;
}

void Window::Add(const v1::StepRecord& row) {
  if (row.begins_window()) updates_.clear();
  if (IsOrdinaryUpdate(row)) updates_.push_back(UpdateOf(row));
  if (std::ssize(updates_) > size_) updates_.pop_front();
}

// The sums are taken anew each time, so that they do not depend on when the window was read.
Window::Spread Window::SpreadOf(double Update::* value) const {
  const auto count = static_cast<double>(updates_.size());
  double sum = 0;
  for (const Update& update : updates_) sum += update.*value;
  const double mean = sum / count;
  double squares = 0;
  for (const Update& update : updates_) squares += std::pow(update.*value - mean, 2);
  return {.mean = mean, .deviation = std::sqrt(squares / std::max(count - 1, 1.0))};
}

}  // namespace lockstep
