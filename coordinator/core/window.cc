#include "coordinator/core/window.h"

#include <algorithm>
#include <cmath>
#include <vector>

#include "base/status_macros.h"
#include "coordinator/core/health.h"

namespace lockstep {
namespace {

constexpr int kFewestToCompare = 4;
constexpr double kDwarfing = 1000;

double MedianOf(std::vector<double> values) {
  const auto median = values.begin() + (std::ssize(values) - 1) / 2;
  std::ranges::nth_element(values, median);
  return *median;
}

bool IsOrdinaryUpdate(const v1::StepRecord& row) {
  return row.decision().apply() && (!row.outlier() || row.begins_window());
}

Window::Update UpdateOf(const v1::StepRecord& row) {
  return {.step = row.decision().step(),
          .batch = BatchOf(row),
          .loss = row.loss(),
          .log_norm = Window::LogOf(row.grad_norm()),
          .learning_rate = row.decision().learning_rate(),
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

void Window::SetUpdateNorm(int64_t step, double norm) {
  if (!updates_.empty() && updates_.back().step == step && updates_.back().update_norm == 0)
    updates_.back().update_norm = norm;
}

double Window::loss_noise() const {
  double squares = 0;
  for (size_t i = 1; i < updates_.size(); ++i)
    squares += std::pow(updates_[i].loss - updates_[i - 1].loss, 2);
  return std::sqrt(squares / 2 / std::max<double>(std::ssize(updates_) - 1, 1));
}

int Window::FirstHarmful(int recent) const {
  std::vector<double> norms;
  norms.reserve(updates_.size());
  for (const Update& update : updates_) norms.push_back(update.update_norm);
  const double usual = MedianOf(norms);
  const auto count = static_cast<int>(norms.size());
  for (int i = std::max(count - recent, 0); i < count; ++i) {
    if (usual > 0 && norms[i] > kWildUpdate * usual) return i;
  }
  return count - 1;
}

bool Window::LastIsWildFor(double learning_rate) const {
  std::vector<double> moves;  // For each unit of the learning rate.
  for (const Update& update : updates_) {
    if (update.learning_rate > 0 && update.update_norm > 0)
      moves.push_back(update.update_norm / update.learning_rate);
  }
  if (std::ssize(moves) < kFewestToCompare) return false;
  // A rate that has just been lowered does not make the update before it wild.
  const double rate = std::max(learning_rate, updates_[updates_.size() - 2].learning_rate);
  return updates_.back().update_norm > kWildUpdate * rate * MedianOf(std::move(moves));
}

bool Window::Dwarfs(double norm) const {
  return std::ssize(updates_) >= kFewestToCompare &&
         LogOf(norm) >
             std::ranges::max(updates_, {}, &Update::log_norm).log_norm + std::log(kDwarfing);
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
