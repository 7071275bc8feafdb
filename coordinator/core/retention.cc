#include "coordinator/core/retention.h"

#include <algorithm>
#include <cmath>
#include <ranges>

#include "base/status_macros.h"
#include "coordinator/core/health.h"

namespace lockstep {

absl::StatusOr<std::vector<int64_t>> RankByValidation(std::span<const int64_t> steps,
                                                      const StepReader& read) {
  std::vector<std::pair<double, int64_t>> losses;
  for (const int64_t step : steps) {
    ASSIGN_OR_RETURN(const std::optional<v1::StepRecord> row, read(step));
    if (row && row->has_validation_loss() && std::isfinite(row->validation_loss()))
      losses.emplace_back(row->validation_loss(), step);
  }
  std::ranges::sort(losses);
  const auto ranked = std::views::values(losses);
  return std::vector(ranked.begin(), ranked.end());
}

absl::StatusOr<std::optional<int64_t>> NewestHealthy(std::span<const int64_t> steps,
                                                     const StepReader& read) {
  for (const int64_t step : std::views::reverse(steps)) {
    ASSIGN_OR_RETURN(const bool healthy, IsHealthy(step, read));
    if (healthy) return step;
  }
  return std::nullopt;
}

absl::StatusOr<std::set<int64_t>> StepsToRetain(const v1::JobSpec& spec,
                                                std::span<const int64_t> steps,
                                                int64_t verified_step, const StepReader& read) {
  std::set<int64_t> retained;
  if (const int count = spec.checkpoint().keep_best(); count > 0) {
    ASSIGN_OR_RETURN(const std::vector<int64_t> ranked, RankByValidation(steps, read));
    for (const int64_t step : std::views::take(ranked, count)) retained.insert(step);
  }
  const int64_t period = spec.checkpoint().keep_every_steps();
  for (const int64_t step : steps) {
    if (period > 0 && step % period == 0) retained.insert(step);
  }
  ASSIGN_OR_RETURN(const std::optional<int64_t> healthy, NewestHealthy(steps, read));
  if (healthy) retained.insert(*healthy);
  const auto unverified = std::ranges::upper_bound(steps, verified_step);
  if (spec.guard().action() == v1::GuardSpec::ACTION_PROTECT &&
      spec.guard().replay_every_steps() > 0 && unverified != steps.begin())
    retained.insert(*std::prev(unverified));
  return retained;
}

}  // namespace lockstep
