#include "coordinator/core/decide.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <map>
#include <numbers>
#include <set>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "coordinator/core/names.h"

namespace lockstep {
namespace {

constexpr double kNan = std::numeric_limits<double>::quiet_NaN();

// Records where an inf or a NaN first appeared. An all-reduce spreads it to every replica, so
// tensors that were bad after the reduction count only if no rank saw a bad one before it.
void AddOrigins(const Tally& tally, std::span<const v1::Vote> votes, v1::StepRecord& step) {
  for (int rank = 0; rank < std::ssize(votes); ++rank) {
    const v1::Vote& vote = votes[rank];
    const auto add = [&](const std::string& tensor) {
      v1::Origin& origin = *step.add_origins();
      origin.set_rank(rank);
      origin.set_tensor(tensor);
      origin.set_nan(std::ranges::count(vote.holding_nan(), tensor) > 0);
    };
    std::ranges::for_each(tally.bad_before_reduction ? vote.nonfinite_before_reduction()
                                                     : vote.nonfinite_after_reduction(),
                          add);
    if (vote.nonfinite_loss() && vote.nonfinite_before_reduction().empty()) add("loss");
  }
}

}  // namespace

Tally::Tally(std::span<const v1::Vote> votes) {
  for (const v1::Vote& vote : votes) {
    loss_sum += vote.nonfinite_loss() ? kNan : vote.loss_sum();
    tokens += vote.tokens();
    squared_norm += vote.squared_norm();
    bad_before_reduction |= !vote.nonfinite_before_reduction().empty();
    bad_after_reduction |= !vote.nonfinite_after_reduction().empty();
  }
}

double Tally::loss() const { return tokens > 0 ? loss_sum / tokens : kNan; }

double Tally::grad_norm() const { return std::sqrt(squared_norm); }

v1::SkipReason Tally::Reason() const {
  if (!std::isfinite(loss_sum)) return v1::SKIP_REASON_NONFINITE_LOSS;
  if (tokens == 0) return v1::SKIP_REASON_NO_TOKENS;
  if (bad_before_reduction) return v1::SKIP_REASON_GRADIENT_OVERFLOW;
  if (bad_after_reduction || !std::isfinite(squared_norm))
    return v1::SKIP_REASON_REDUCTION_OVERFLOW;
  return v1::SKIP_REASON_NONE;
}

std::string ReasonToRefuseVote(const v1::Vote& vote, const v1::StepOrder* open) {
  constexpr int kMostNames = 8;
  constexpr size_t kMostBytes = 1 << 20;
  constexpr int64_t kMostTokens = int64_t{1} << 40;
  const auto usable = [](double value) { return value >= 0 && std::isfinite(value); };
  if (open == nullptr || vote.round() != open->round() || vote.step() != open->step())
    return absl::StrCat("step ", vote.step(), " is not open");
  if (vote.loss_scale() != open->loss_scale())
    return absl::StrCat("its loss scale is ", vote.loss_scale(), ", not ", open->loss_scale());
  if (vote.squared_norm() < 0 || !std::ranges::all_of(vote.norm_shares(), usable))
    return "it has a negative norm";
  const auto countable = [](const auto& part) {
    return part.tokens() >= 0 && part.tokens() <= kMostTokens;
  };
  if (!countable(vote) || !std::ranges::all_of(vote.sources(), countable) ||
      !usable(vote.compute_seconds()) || !usable(vote.saving_seconds()))
    return "its tokens or its time are out of range";
  if (vote.ByteSizeLong() > kMostBytes ||
      std::max({vote.nonfinite_before_reduction_size(), vote.nonfinite_after_reduction_size()}) >
          kMostNames)
    return "it is too large";
  return "";
}

void AddSourceLosses(const v1::ResolvedJob& job, std::span<const v1::Vote> votes,
                     v1::Validation& validation) {
  if (job.validation_sources_size() < 2) return;
  for (int i = 0; i < job.validation_sources_size(); ++i) {
    double loss_sum = 0;
    int64_t tokens = 0;
    for (const v1::Vote& vote : votes) {
      if (i >= vote.sources_size()) continue;
      loss_sum += vote.sources(i).loss_sum();
      tokens += vote.sources(i).tokens();
    }
    v1::SourceValidation& source = *validation.add_sources();
    source.set_name(job.validation_sources(i).name());
    source.set_loss(tokens > 0 ? loss_sum / tokens : kNan);
    source.set_tokens(tokens);
  }
}

double LearningRate(const v1::OptimizerSpec& optimizer, int64_t update, int64_t steps) {
  const int64_t warmup = optimizer.warmup_steps();
  if (update <= warmup) return optimizer.lr() * update / warmup;
  if (optimizer.schedule() == v1::OptimizerSpec::SCHEDULE_CONSTANT) return optimizer.lr();
  if (optimizer.schedule() == v1::OptimizerSpec::SCHEDULE_WSD) {
    const int64_t decayed = std::max<int64_t>(update - (steps - optimizer.decay_steps()), 0);
    const double left = 1 - static_cast<double>(decayed) / optimizer.decay_steps();
    return optimizer.min_lr() + (optimizer.lr() - optimizer.min_lr()) * left;
  }
  const double progress = static_cast<double>(update - warmup) / (steps - warmup);
  if (optimizer.schedule() == v1::OptimizerSpec::SCHEDULE_LINEAR)
    return optimizer.min_lr() + (optimizer.lr() - optimizer.min_lr()) * (1 - progress);
  return optimizer.min_lr() +
         (optimizer.lr() - optimizer.min_lr()) * (1 + std::cos(std::numbers::pi * progress)) / 2;
}

v1::StepRecord BeforeFirstStep(const Scaler& scaler) {
  v1::StepRecord start;
  *start.mutable_scaler() = scaler.Initial();
  return start;
}

v1::StepRecord Decide(const v1::JobSpec& spec, const Scaler& scaler, const v1::StepRecord& previous,
                      std::span<const v1::Vote> votes) {
  const Tally tally(votes);
  const int64_t updates = previous.decision().adam_count();
  v1::StepRecord step;
  step.set_loss(tally.loss());
  step.set_tokens(tally.tokens);

  v1::Decision& decision = *step.mutable_decision();
  decision.set_step(previous.decision().step() + 1);
  decision.set_reason(tally.Reason());
  decision.set_apply(decision.reason() == v1::SKIP_REASON_NONE);
  decision.set_loss_scale(previous.scaler().scale());
  decision.set_learning_rate(LearningRate(spec.optimizer(), updates + 1, spec.steps()));
  decision.set_adam_count(updates + (decision.apply() ? 1 : 0));

  if (decision.apply()) {
    decision.set_beta1(spec.optimizer().betas(0));
    decision.set_beta2(spec.optimizer().betas(1));
    decision.set_epsilon(spec.optimizer().eps());
    decision.set_weight_decay(spec.optimizer().weight_decay());
    const double limit = spec.optimizer().clip_norm();
    step.set_grad_norm(tally.grad_norm());
    decision.set_clip_coefficient(limit > 0 ? std::min(1.0, limit / (step.grad_norm() + 1e-6)) : 1);
    *step.mutable_scaler() = scaler.AfterCleanStep(previous.scaler());
  } else if (decision.reason() == v1::SKIP_REASON_NO_TOKENS) {
    *step.mutable_scaler() = previous.scaler();
  } else {
    AddOrigins(tally, votes, step);
    *step.mutable_scaler() = scaler.AfterOverflow(previous.scaler());
  }
  return step;
}

void AddLargestNorms(std::span<const v1::Vote> votes, std::span<const std::string> tensors,
                     v1::StepRecord& step) {
  constexpr size_t kKept = 5;
  std::vector<std::pair<double, size_t>> sums(tensors.size());
  for (size_t id = 0; id < sums.size(); ++id) sums[id].second = id;
  for (const v1::Vote& vote : votes) {
    for (int id = 0; id < std::min<int64_t>(vote.norm_shares_size(), std::ssize(sums)); ++id)
      sums[id].first += vote.norm_shares(id) * vote.squared_norm();
  }
  const std::span kept = std::span(sums).first(std::min(kKept, sums.size()));
  std::ranges::partial_sort(sums, sums.begin() + std::ssize(kept), std::greater());
  for (const auto& [sum, id] : kept) {
    v1::TensorNorm& norm = *step.add_largest();
    norm.set_tensor(tensors[id]);
    norm.set_squared_norm(sum);
  }
}

std::string DescribeDifferingCopies(std::span<const v1::Vote> votes,
                                    std::span<const std::string> tensors) {
  static constexpr size_t kRanksNamed = 8;
  // For each part of a tensor, the ranks that reported each checksum.
  std::map<std::pair<int, uint64_t>, std::map<uint32_t, std::vector<int>>> reporters;
  for (int rank = 0; rank < std::ssize(votes); ++rank) {
    for (const v1::Digest& digest : votes[rank].digests())
      reporters[{digest.tensor(), digest.part()}][digest.crc32c()].push_back(rank);
  }
  for (const auto& [part, versions] : reporters) {
    if (versions.size() == 1 || part.first < 0 || part.first >= std::ssize(tensors)) continue;
    std::vector<std::vector<int>> groups;
    for (const auto& [checksum, ranks] : versions) groups.push_back(ranks);
    std::ranges::sort(groups, {}, [](const std::vector<int>& ranks) {
      return std::pair(ranks.size(), ranks.front());
    });
    const auto name = [](std::span<const int> ranks) {
      return absl::StrCat(ranks.size() == 1 ? "rank " : "ranks ",
                          absl::StrJoin(ranks.first(std::min(kRanksNamed, ranks.size())), ", "),
                          ranks.size() > kRanksNamed ? " and more" : "");
    };
    return absl::StrCat(tensors[part.first], " on ", name(groups.front()),
                        " differs from its copy on ", name(groups.back()));
  }
  return "";
}

std::string DescribeSkip(const v1::StepRecord& step) {
  std::string reason = NameOf(step.decision().reason());
  if (step.origins().empty()) return reason;
  std::set<int> others;
  for (const v1::Origin& origin : step.origins()) others.insert(origin.rank());
  others.erase(step.origins(0).rank());
  return absl::StrCat(reason, ", first seen on rank ", step.origins(0).rank(), " in ",
                      step.origins(0).tensor(),
                      others.empty() ? "" : absl::StrCat(", and on ", others.size(), " more"));
}

}  // namespace lockstep
