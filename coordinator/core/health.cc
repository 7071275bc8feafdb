#include "coordinator/core/health.h"

#include <algorithm>
#include <cmath>

#include "base/status_macros.h"

namespace lockstep {
namespace {

constexpr int64_t kAveragedUpdates = 32;
// One batch may have a loss this much below the usual by chance, so a level of few counts for less.
constexpr double kLuck = 2;

bool LooksWell(const v1::StepRecord& row) {
  if (row.diagnosis() == v1::DIAGNOSIS_DATA) return true;  // The guard has tested the weights.
  if (row.outlier() || IsFarAboveBest(row.trend().level(), row.trend())) return false;
  // Half of a single batch's loss must be far above, since that is noisy.
  return row.tokens() == 0 ||
         (std::isfinite(row.loss()) && !IsFarAboveBest(row.loss() / 2, row.trend()));
}

}  // namespace

v1::Trend TrendAfter(v1::Trend trend, const v1::StepRecord& row) {
  // On data that the guard has accepted as new, the old best says nothing.
  if (row.begins_window() && row.diagnosis() == v1::DIAGNOSIS_DATA) trend.clear_updates();
  if (row.tokens() > 0) trend.set_loss(row.loss());
  if (row.outlier() && !row.begins_window()) {
    trend.set_outliers(trend.outliers() + 1);
  } else if (row.decision().apply()) {
    trend.set_outliers(0);
  }
  if (!row.decision().apply()) return trend;

  const int64_t updates = trend.updates() + 1;
  trend.set_updates(updates);
  trend.set_level(trend.level() +
                  (row.loss() - trend.level()) / std::min(updates, kAveragedUpdates));
  const double level =
      trend.level() + (updates < kAveragedUpdates ? kLuck / std::sqrt(updates) : 0);
  // A loss that falls faster than one over the root of the updates is a stretch of easy data, after
  // which ordinary data must not look like a divergence.
  if (trend.has_floor()) {
    const double lowest = trend.floor() * std::sqrt(1 - 1.0 / row.decision().adam_count());
    trend.set_floor(std::clamp(level, lowest, trend.floor()));
  } else if (updates == kAveragedUpdates) {
    trend.set_floor(level);
  }
  if (updates == 1 || level < trend.best()) {
    trend.set_best(std::max(level, trend.floor()));
    trend.set_best_step(row.decision().step());
  }
  return trend;
}

bool IsFarAboveBest(double loss, const v1::Trend& trend) {
  return trend.updates() > 0 && loss > 1.3 * trend.best() + 0.2;
}

bool HasRunAway(double loss, const v1::Trend& trend) {
  return trend.updates() > 0 && loss > 1.5 * trend.best() + 0.5;
}

absl::StatusOr<bool> HasWildUpdate(int64_t step, const StepReader& read) {
  ASSIGN_OR_RETURN(const std::optional<v1::StepRecord> own, read(step));
  ASSIGN_OR_RETURN(const std::optional<v1::StepRecord> before, read(step - 1));
  return own && before && before->update_norm() > 0 &&
         own->update_norm() > kWildUpdate * before->update_norm();
}

absl::StatusOr<bool> IsHealthy(int64_t step, const StepReader& read) {
  ASSIGN_OR_RETURN(const std::optional<v1::StepRecord> next, read(step + 1));
  if (next && next->tokens() > 0) return LooksWell(*next);
  ASSIGN_OR_RETURN(const std::optional<v1::StepRecord> own, read(step));
  if (!own) return true;
  ASSIGN_OR_RETURN(const bool wild, HasWildUpdate(step, read));
  return LooksWell(*own) && !wild && std::isfinite(own->update_norm());
}

}  // namespace lockstep
