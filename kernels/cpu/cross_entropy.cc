// Cross-entropy over a vocabulary that is split between ranks.
#include <algorithm>
#include <cmath>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/cross_entropy.cc"
#include "hwy/foreach_target.h"  // Must come before simd-inl.h.
#include "kernels/cpu/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace lockstep::cpu::HWY_NAMESPACE {
namespace {

struct Statistics {
  float largest;
  float sum;  // The sum of exp(logit - largest).
  float target;
};

absl::Status LogitStatistics(const op::LogitStatistics& op, const Team& team) {
  team.ForEachRow(op.logits, [&](int64_t token) HWY_ATTR {
    const Block logits = Block(op.logits).At(token);
    const float largest = Largest(logits, op.range.count);
    Vec sum = Splat(0);
    ForEachVector(op.range.count, [&](Lanes at) HWY_ATTR {
      sum = hn::Add(sum, Within(at, Exp(hn::Sub(Load(logits, at), Splat(largest)))));
    });
    const int32_t target = static_cast<const int32_t*>(op.targets.data())[token];
    static_cast<Statistics*>(op.statistics.data())[token] = {
        largest, Total(sum),
        op.range.Contains(target) ? hn::GetLane(Load(logits, {target - op.range.first, 1})) : 0};
  });
  return absl::OkStatus();
}

Statistics Combine(const op::CrossEntropy& op, int64_t token) {
  const auto* all = static_cast<const Statistics*>(op.statistics.data());
  const int64_t tokens = op.logits.rows();
  Statistics whole = {all[token].largest, 0, 0};
  for (int64_t i = token; i < op.statistics.rows(); i += tokens) {
    whole.largest = std::max(whole.largest, all[i].largest);
  }
  for (int64_t i = token; i < op.statistics.rows(); i += tokens) {
    whole.sum += all[i].sum * std::exp(all[i].largest - whole.largest);
    whole.target += all[i].target;
  }
  return whole;
}

absl::Status CrossEntropy(const op::CrossEntropy& op, const Team& team) {
  team.ForEachRow(op.logits, [&](int64_t token) HWY_ATTR {
    const Block logits = Block(op.logits).At(token);
    const int32_t target = static_cast<const int32_t*>(op.targets.data())[token];
    const Statistics whole = Combine(op, token);
    static_cast<float*>(op.losses.data())[token] =
        target < 0 ? 0 : std::log(whole.sum) + (whole.largest - whole.target);

    const auto gradient = [&](Vec logit, float one_hot) HWY_ATTR {
      const Vec weight = Exp(hn::Sub(logit, Splat(whole.largest)));
      return hn::Mul(hn::MulSub(weight, Splat(1 / whole.sum), Splat(one_hot)),
                     Splat(op.gradient_scale));
    };
    const int64_t live = target < 0 ? 0 : op.range.count;
    ForEachVector(live,
                  [&](Lanes at) HWY_ATTR { Store(gradient(Load(logits, at), 0), logits, at); });
    if (op.range.Contains(target)) {
      Store(gradient(Splat(whole.target), 1), logits, {target - op.range.first, 1});
    }
    const Block rest = logits.At(0, live);
    ForEachVector(op.logits.cols() - live, [=](Lanes at) HWY_ATTR { Store(Splat(0), rest, at); });
  });
  return absl::OkStatus();
}

}  // namespace
}  // namespace lockstep::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace lockstep::cpu {

LOCKSTEP_DISPATCH_OP(LogitStatistics)
LOCKSTEP_DISPATCH_OP(CrossEntropy)

}  // namespace lockstep::cpu
#endif
