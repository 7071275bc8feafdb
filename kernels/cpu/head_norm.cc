// RMSNorm over each query head and key head of a joined QKV tensor.
#include <algorithm>
#include <cmath>
#include <cstring>

#include "base/status_macros.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/head_norm.cc"
#include "hwy/foreach_target.h"  // Must come before simd-inl.h.
#include "kernels/cpu/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace lockstep::cpu::HWY_NAMESPACE {
namespace {

// Normalizes one head, and returns 1 / its root mean square.
HWY_INLINE float NormalizeHead(Block x, Gain gain, int64_t width, float epsilon, Block y) {
  Vec squares = Splat(0);
  ForEachVector(width, [&](Lanes at) HWY_ATTR {
    const Vec value = Load(x, at);
    squares = hn::MulAdd(value, value, squares);
  });
  const float inverse_rms = 1 / std::sqrt(Total(squares) / width + epsilon);
  ForEachVector(width, [=](Lanes at) HWY_ATTR {
    Store(hn::Mul(hn::Mul(Load(x, at), Splat(inverse_rms)), gain.At(at)), y, at);
  });
  return inverse_rms;
}

absl::Status HeadNorm(const op::HeadNorm& op, const Team& team) {
  const int64_t width = op.head_width();
  const int64_t normed_heads = op.heads + op.kv_heads;
  team.ForEachRow(op.qkv, [&](int64_t token) HWY_ATTR {
    const Block x = Block(op.qkv).At(token), y = Block(op.y).At(token);
    float* statistics = Block(op.statistics).At(token).as<float>();
    for (int64_t head = 0; head < normed_heads; ++head) {
      statistics[head] = NormalizeHead(
          x.At(0, head * width), {head < op.heads ? op.query_gain : op.key_gain, op.gain_offset},
          width, op.epsilon, y.At(0, head * width));
    }
    std::memcpy(y.At(0, normed_heads * width).as<char>(), x.At(0, normed_heads * width).as<char>(),
                op.kv_heads * width * SizeOf(op.y.dtype()));
  });
  return absl::OkStatus();
}

// With n the normalized head and g = d_y gain, turns d_y into (g - n mean(g n)) / rms in place.
// Adds d_y n to `d_gain`, unless that is null.
HWY_INLINE void BackwardHead(Block x, Gain gain, int64_t width, float inverse_rms, Block gradient,
                             float* d_gain) {
  Vec sum_gn = Splat(0);
  ForEachVector(width, [&](Lanes at) HWY_ATTR {
    const Vec n = Within(at, hn::Mul(Load(x, at), Splat(inverse_rms)));
    sum_gn = hn::MulAdd(hn::Mul(Load(gradient, at), gain.At(at)), n, sum_gn);
  });
  const float mean_gn = Total(sum_gn) / width;
  ForEachVector(width, [=](Lanes at) HWY_ATTR {
    const Vec n = hn::Mul(Load(x, at), Splat(inverse_rms)), d_y = Load(gradient, at);
    if (d_gain != nullptr) Store(hn::MulAdd(d_y, n, Load(d_gain, at)), d_gain, at);
    const Vec projected = hn::NegMulAdd(n, Splat(mean_gn), hn::Mul(d_y, gain.At(at)));
    Store(hn::Mul(projected, Splat(inverse_rms)), gradient, at);
  });
}

// Adds up one gain's partial sums, which are a row for each band, in the order of the bands.
void AddBands(Block partials, int64_t bands, Tensor d_gain, op::Write write) {
  for (int64_t col = 0; col < d_gain.size(); col += kStripWidth) {
    AddColumnSums(
        bands, std::min(kStripWidth, d_gain.size() - col), Block(d_gain).At(0, col), write,
        [=](int64_t band, Lanes at) HWY_ATTR { return Load(partials.At(band, col), at); });
  }
}

// A gain is too narrow to share out by columns, as NormBackward does. So each task takes a band of
// tokens and keeps partial sums of its own. The bands depend on the number of tokens alone.
absl::Status HeadNormBackward(const op::HeadNormBackward& op, const Team& team) {
  const op::HeadNorm& forward = op.forward;
  const int64_t tokens = forward.qkv.rows(), width = forward.head_width();
  RETURN_IF_ERROR(team.Require(HeadNormScratch(width)));
  Scratch scratch = team.ScratchOf(0);
  const Block query_partials = TakeBlock(scratch, kHeadNormBands, width);
  const Block key_partials = TakeBlock(scratch, kHeadNormBands, width);
  const int64_t height = std::max<int64_t>(CeilDiv(tokens, kHeadNormBands), 8);

  team.ForEachRange(tokens, height, [&](int64_t first, int64_t count) HWY_ATTR {
    const auto zeroed_row = [&](Block partials) {
      float* row = partials.At(first / height).as<float>();
      std::fill_n(row, width, 0.0F);
      return row;
    };
    float* d_query_gain = op.d_query_gain ? zeroed_row(query_partials) : nullptr;
    float* d_key_gain = op.d_key_gain ? zeroed_row(key_partials) : nullptr;
    for (int64_t token = first; token < first + count; ++token) {
      const float* statistics = Block(forward.statistics).At(token).as<float>();
      for (int64_t head = 0; head < forward.heads + forward.kv_heads; ++head) {
        const bool is_query = head < forward.heads;
        BackwardHead(Block(forward.qkv).At(token, head * width),
                     {is_query ? forward.query_gain : forward.key_gain, forward.gain_offset}, width,
                     statistics[head], Block(op.gradient).At(token, head * width),
                     is_query ? d_query_gain : d_key_gain);
      }
    }
  });
  const int64_t bands = CeilDiv(tokens, height);
  if (op.d_query_gain) AddBands(query_partials, bands, op.d_query_gain, op.write);
  if (op.d_key_gain) AddBands(key_partials, bands, op.d_key_gain, op.write);
  return absl::OkStatus();
}

}  // namespace
}  // namespace lockstep::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace lockstep::cpu {

LOCKSTEP_DISPATCH_OP(HeadNorm)
LOCKSTEP_DISPATCH_OP(HeadNormBackward)

}  // namespace lockstep::cpu
#endif
