// The residual connection and layer norm. A row is read from memory once, and then from L1.
#include <cmath>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/norm.cc"
#include "hwy/foreach_target.h"  // Must come before simd-inl.h.
#include "kernels/cpu/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace lockstep::cpu::HWY_NAMESPACE {
namespace {

struct Statistics {
  float mean;
  float inverse_deviation;

  HWY_INLINE Vec Normalize(Vec x) const {
    return hn::Mul(hn::Sub(x, Splat(mean)), Splat(inverse_deviation));
  }
};

// The variance takes a second pass, because the mean of squares less the squared mean would cancel
// when the mean is large.
Statistics StatisticsOf(Block row, int64_t width, float epsilon, bool centred) {
  Vec sum = Splat(0);
  ForEachVector(centred ? width : 0, [&](Lanes at) HWY_ATTR { sum = hn::Add(sum, Load(row, at)); });
  const float mean = Total(sum) / width;
  Vec squares = Splat(0);
  ForEachVector(width, [&](Lanes at) HWY_ATTR {
    const Vec deviation = Within(at, hn::Sub(Load(row, at), Splat(mean)));
    squares = hn::MulAdd(deviation, deviation, squares);
  });
  return {mean, 1 / std::sqrt(Total(squares) / width + epsilon)};
}

absl::Status ResidualNorm(const op::ResidualNorm& op, const Team& team) {
  const int64_t width = op.x.cols();
  team.ForEachRow(op.x, [&](int64_t row) HWY_ATTR {
    Block x = Block(op.x).At(row);
    if (op.branch) {
      const Block branch = Block(op.branch).At(row);
      const Block bias = op.bias;
      const Block sum = Block(op.sum).At(row);
      ForEachVector(width, [=](Lanes at) HWY_ATTR {
        const Vec added = bias ? hn::Add(Load(branch, at), Load(bias, at)) : Load(branch, at);
        Store(hn::Add(Load(x, at), added), sum, at);
      });
      x = sum;
    }
    if (!op.gain) return;
    const Statistics statistics = StatisticsOf(x, width, op.epsilon, static_cast<bool>(op.shift));
    static_cast<Statistics*>(op.statistics.data())[row] = statistics;
    const Gain gain = {op.gain, op.gain_offset};
    const Block shift = op.shift;
    const Block y = Block(op.y).At(row);
    ForEachVector(width, [=](Lanes at) HWY_ATTR {
      Store(hn::MulAdd(statistics.Normalize(Load(x, at)), gain.At(at),
                       shift ? Load(shift, at) : Splat(0)),
            y, at);
    });
  });
  return absl::OkStatus();
}

// With n the normalised row and g = d_y gain: d_x = (g - mean(g) - n mean(g n)) / deviation.
void NormBackwardRow(const op::NormBackward& op, int64_t row, Statistics statistics) {
  const int64_t width = op.x.cols();
  const Block x = Block(op.x).At(row);
  const Block d_y = Block(op.d_y).At(row);
  const Gain gain = {op.gain, op.gain_offset};
  Vec sum_g = Splat(0);
  Vec sum_gn = Splat(0);
  ForEachVector(width, [&](Lanes at) HWY_ATTR {
    const Vec g = hn::Mul(Load(d_y, at), gain.At(at));
    sum_g = hn::Add(sum_g, g);
    sum_gn = hn::MulAdd(g, Within(at, statistics.Normalize(Load(x, at))), sum_gn);
  });
  const float mean_g = op.centered ? Total(sum_g) / width : 0;
  const float mean_gn = Total(sum_gn) / width;
  const Block d_residual = Block(op.d_residual).At(row);
  const Block d_x = Block(op.d_x).At(row);
  ForEachVector(width, [=](Lanes at) HWY_ATTR {
    const Vec centred = hn::MulSub(Load(d_y, at), gain.At(at), Splat(mean_g));
    const Vec projected = hn::NegMulAdd(statistics.Normalize(Load(x, at)), Splat(mean_gn), centred);
    const Vec residual = d_residual ? Load(d_residual, at) : Splat(0);
    Store(hn::MulAdd(projected, Splat(statistics.inverse_deviation), residual), d_x, at);
  });
}

absl::Status NormBackward(const op::NormBackward& op, const Team& team) {
  CHECK(op.centered || !op.d_shift) << "an RMS norm has no shift";
  const auto* statistics = static_cast<const Statistics*>(op.statistics.data());
  team.ForEachRow(op.x, [&](int64_t row) HWY_ATTR { NormBackwardRow(op, row, statistics[row]); });
  if (!op.d_gain && !op.d_shift) return absl::OkStatus();
  team.ForEachRange(op.x.cols(), kStripWidth, [&](int64_t col, int64_t cols) HWY_ATTR {
    const Block x = Block(op.x).At(0, col);
    const Block d_y = Block(op.d_y).At(0, col);
    if (op.d_gain) {
      AddColumnSums(op.x.rows(), cols, Block(op.d_gain).At(0, col), op.write,
                    [=](int64_t row, Lanes at) HWY_ATTR {
                      return hn::Mul(LoadDownStrip(d_y, row, at),
                                     statistics[row].Normalize(LoadDownStrip(x, row, at)));
                    });
    }
    if (!op.d_shift) return;
    AddColumnSums(op.x.rows(), cols, Block(op.d_shift).At(0, col), op.write,
                  [=](int64_t row, Lanes at) HWY_ATTR { return Load(d_y.At(row), at); });
  });
  return absl::OkStatus();
}

}  // namespace
}  // namespace lockstep::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace lockstep::cpu {

LOCKSTEP_DISPATCH_OP(ResidualNorm)
LOCKSTEP_DISPATCH_OP(NormBackward)

}  // namespace lockstep::cpu
#endif
