// op::Measure, the pass behind the guard's probes.
#include "kernels/measure.h"

#include <array>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/measure.cc"
#include "hwy/foreach_target.h"  // Must come before simd-inl.h.
#include "kernels/cpu/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace lockstep::cpu::HWY_NAMESPACE {
namespace {

Measured MeasurePiece(const op::Measure& op, int64_t first, int64_t count) {
  const hn::RebindToUnsigned<Tag> words;
  const Tensor values = op.values.Elements(first, count);
  const auto smallest_normal = hn::Set(words, op.smallest_normal_bits());
  const auto stride = hn::Set(words, static_cast<uint32_t>(2 * hn::Lanes(words)));
  const auto indices = hn::Iota(words, static_cast<uint32_t>(first));
  auto factors = hn::Add(hn::Add(indices, indices), hn::Set(words, 1));
  auto largest = hn::Zero(words);
  auto checksum = hn::Zero(words);
  // Lanes past the end are 0, so it is the normal values that are counted.
  int64_t normal = 0;
  ForEachVector(count, [&](Lanes at) HWY_ATTR {
    const auto bits = hn::BitCast(words, Load(values, at));
    const auto magnitude = hn::And(bits, hn::Set(words, 0x7FFFFFFF));
    largest = hn::Max(largest, magnitude);
    normal += static_cast<int64_t>(hn::CountTrue(words, hn::Ge(magnitude, smallest_normal)));
    checksum = hn::MulAdd(bits, factors, checksum);
    factors = hn::Add(factors, stride);
  });
  return {.largest_bits = hn::ReduceMax(words, largest),
          .checksum = hn::ReduceSum(words, checksum),
          .tiny = count - normal};
}

absl::Status Measure(const op::Measure& op, const Team& team) {
  constexpr int64_t kMostPieces = 64;
  const int64_t size = op.values.size();
  const int64_t grain = std::max(Team::kElementsPerTask, CeilDiv(size, kMostPieces));
  std::array<Measured, kMostPieces> pieces;
  team.ForEachRange(size, grain, [&](int64_t first, int64_t count) HWY_ATTR {
    pieces[first / grain] = MeasurePiece(op, first, count);
  });
  Measured all;
  for (const Measured& piece : pieces) all.Include(piece);
  all.AddTo(static_cast<double*>(op.totals.data()), size);
  return absl::OkStatus();
}

}  // namespace
}  // namespace lockstep::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace lockstep::cpu {

LOCKSTEP_DISPATCH_OP(Measure)

}  // namespace lockstep::cpu
#endif
