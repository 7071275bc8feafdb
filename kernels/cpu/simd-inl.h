// Vectors of fp32 over memory of any floating-point type. Highway compiles this header, and each
// file that includes it, once for every instruction set, and picks one at run time.
#if defined(LOCKSTEP_SIMD_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef LOCKSTEP_SIMD_INL_H_
#undef LOCKSTEP_SIMD_INL_H_
#else
#define LOCKSTEP_SIMD_INL_H_
#endif

#include <algorithm>
#include <cstdint>
#include <limits>
#include <numbers>

#include "hwy/cache_control.h"
#include "hwy/highway.h"
#include "kernels/cpu/convert.h"
#include "kernels/cpu/kernels.h"

// Defines Run(op::Name), which calls the function Name as compiled for this CPU's instruction set.
#undef LOCKSTEP_DISPATCH_OP
#define LOCKSTEP_DISPATCH_OP(Name)                         \
  HWY_EXPORT(Name);                                        \
  absl::Status Run(const op::Name& op, const Team& team) { \
    return HWY_DYNAMIC_DISPATCH(Name)(op, team);           \
  }

HWY_BEFORE_NAMESPACE();
namespace lockstep::cpu::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

using Tag = hn::ScalableTag<float>;
using Vec = hn::Vec<Tag>;

// The columns of a row that one vector covers.
struct Lanes {
  int64_t first;
  size_t count;

  HWY_INLINE bool whole() const { return count == hn::Lanes(Tag()); }
};

// Calls body(lanes) over columns [0, size). Only the last call may get less than a whole vector,
// and that call is inlined separately, so the main loop has no masks.
template <typename Body>
HWY_INLINE HWY_FLATTEN void ForEachVector(int64_t size, Body body) {
  const size_t width = hn::Lanes(Tag());
  int64_t first = 0;
  for (; size - first >= static_cast<int64_t>(width); first += width) body(Lanes{first, width});
  if (first < size) body(Lanes{first, static_cast<size_t>(size - first)});
}

HWY_INLINE Vec Splat(float value) { return hn::Set(Tag(), value); }
HWY_INLINE float Total(Vec v) { return hn::ReduceSum(Tag(), v); }

// Returns `v` in the lanes within the row, and `outside` in the lanes past its end.
HWY_INLINE Vec Within(Lanes lanes, Vec v, float outside = 0) {
  return lanes.whole() ? v : hn::IfThenElse(hn::FirstN(Tag(), lanes.count), v, Splat(outside));
}

template <typename V>
HWY_INLINE Vec Widen(V narrow) {
  return hn::PromoteTo(Tag(), narrow);
}

template <typename Stored>
HWY_INLINE hn::Vec<Stored> Narrow(Stored stored, Vec v) {
  return hn::DemoteTo(stored, v);
}

#if HWY_ARCH_X86 && HWY_TARGET > HWY_AVX2
// Without F16C, Highway's fp16 conversions know no inf and no NaN. The compiler's do.
using HalfTag = hn::Rebind<hwy::float16_t, Tag>;
constexpr size_t kLanes = hn::MaxLanes(Tag());

HWY_INLINE Vec Widen(hn::Vec<HalfTag> narrow) {
  _Float16 from[kLanes];
  float to[kLanes];
  hwy::CopyBytes<sizeof from>(&narrow, from);
  std::ranges::copy(from, to);
  return hn::LoadU(Tag(), to);
}

HWY_INLINE hn::Vec<HalfTag> Narrow(HalfTag stored, Vec v) {
  float from[kLanes];
  hwy::float16_t to[kLanes];
  hn::StoreU(v, Tag(), from);
  for (size_t i = 0; i < kLanes; ++i)
    to[i] = hwy::BitCastScalar<hwy::float16_t>(static_cast<_Float16>(from[i]));
  return hn::LoadU(stored, to);
}
#endif

// Loads one vector of a row as fp32. Lanes past the end of the row are 0.
template <typename T>
HWY_INLINE Vec Load(const T* row, Lanes lanes) {
  const hn::Rebind<T, Tag> stored;
  const T* from = row + lanes.first;
  const auto v = lanes.whole() ? hn::LoadU(stored, from) : hn::LoadN(stored, from, lanes.count);
  if constexpr (hwy::IsSame<T, float>()) {
    return v;
  } else {
    return Widen(v);
  }
}

// Rounds and stores one vector of a row, and returns the rounded values.
template <typename T>
HWY_INLINE Vec Store(Vec v, T* row, Lanes lanes) {
  const hn::Rebind<T, Tag> stored;
  T* to = row + lanes.first;
  if constexpr (hwy::IsSame<T, float>()) {
    lanes.whole() ? hn::StoreU(v, stored, to) : hn::StoreN(v, stored, to, lanes.count);
    return v;
  } else {
    const auto rounded = Narrow(stored, v);
    lanes.whole() ? hn::StoreU(rounded, stored, to) : hn::StoreN(rounded, stored, to, lanes.count);
    return Widen(rounded);
  }
}

// Calls body(T()) for the type T of `dtype`, for loops that are hot enough to be compiled once for
// each type.
template <typename Body>
HWY_INLINE void WithType(DType dtype, Body body) {
  if (dtype == DType::kF16) return body(hwy::float16_t());
  if (dtype == DType::kBF16) return body(hwy::bfloat16_t());
  body(0.0F);
}

// Load and Store for a type known at run time. The branch goes one way for a whole op, so it is
// always predicted, and each kernel is compiled once rather than once for each mix of types.
HWY_INLINE Vec Load(Block row, Lanes lanes) {
  if (row.dtype() == DType::kF16) return Load(row.as<hwy::float16_t>(), lanes);
  if (row.dtype() == DType::kBF16) return Load(row.as<hwy::bfloat16_t>(), lanes);
  return Load(row.as<float>(), lanes);
}

HWY_INLINE Vec Store(Vec v, Block row, Lanes lanes) {
  if (row.dtype() == DType::kF16) return Store(v, row.as<hwy::float16_t>(), lanes);
  if (row.dtype() == DType::kBF16) return Store(v, row.as<hwy::bfloat16_t>(), lanes);
  return Store(v, row.as<float>(), lanes);
}

// A norm's gain, which a model may store less an offset.
struct Gain {
  HWY_INLINE Vec At(Lanes lanes) const { return hn::Add(Load(stored, lanes), Splat(offset)); }

  Block stored;
  float offset;
};

HWY_INLINE void AddTo(Vec v, Block row, Lanes lanes, op::Write write = op::Write::kAdd) {
  Store(hn::Add(write == op::Write::kAdd ? Load(row, lanes) : Splat(0), v), row, lanes);
}

// e^x = 2^n e^r, with n whole and |r| at most ln(2) / 2, to about one unit in the last place.
// Unlike Highway's Exp it keeps a NaN, and it gives 0 in place of a subnormal, which would slow
// down every later multiplication. It also takes half the instructions.
HWY_INLINE Vec Exp(Vec x) {
  // Adding this leaves the biased exponent of 2^n in the lowest bits.
  const Vec rounder = Splat(0x1.8p23F + 127);
  const Vec rounded = hn::MulAdd(x, Splat(std::numbers::log2e_v<float>), rounder);
  const Vec n = hn::Sub(rounded, rounder);
  // ln(2) in two parts, the first so short that its product with n is exact.
  const Vec r = hn::NegMulAdd(n, Splat(1.4286068e-6F), hn::NegMulAdd(n, Splat(0x1.62e4p-1F), x));
  Vec series = Splat(0.0013814559F);  // A minimax fit, with a relative error of 3e-9.
  HWY_UNROLL(6)
  for (const float term : {0.008368736F, 0.04166839F, 0.16666521F, 0.49999994F, 1.0F, 1.0F})
    series = hn::MulAdd(series, r, Splat(term));
  const Vec power =
      hn::BitCast(Tag(), hn::ShiftLeft<23>(hn::BitCast(hn::RebindToUnsigned<Tag>(), rounded)));
  return hn::IfThenElse(hn::Gt(x, Splat(87)), hn::Inf(Tag()),
                        hn::IfThenZeroElse(hn::Lt(x, Splat(-87)), hn::Mul(series, power)));
}

// gelu(x) is x times this.
HWY_INLINE Vec GeluGate(Vec x) {
  const Vec exponent =
      hn::Mul(x, hn::MulAdd(hn::Mul(x, x), Splat(-op::kGeluCubic), Splat(-op::kGeluLinear)));
  return hn::Div(Splat(1), hn::Add(Splat(1), Exp(exponent)));
}

HWY_INLINE Vec GeluSlope(Vec x) {
  const Vec gate = GeluGate(x);
  const Vec slope_of_cubic =
      hn::MulAdd(hn::Mul(x, x), Splat(3 * op::kGeluCubic), Splat(op::kGeluLinear));
  const Vec slope_of_gate = hn::Mul(hn::NegMulAdd(gate, gate, gate), slope_of_cubic);
  return hn::MulAdd(x, slope_of_gate, gate);
}

// Returns the largest of `size` values, or -inf if there are none. A NaN may be passed over.
template <typename Row>
HWY_INLINE float Largest(Row row, int64_t size) {
  constexpr float kLowest = -std::numeric_limits<float>::infinity();
  Vec largest = Splat(kLowest);
  ForEachVector(size, [&](Lanes at) HWY_ATTR {
    largest = hn::Max(largest, Within(at, Load(row, at), kLowest));
  });
  return hn::ReduceMax(Tag(), largest);
}

// Sums over rows are cut into strips of this many columns, and each task takes one strip.
inline constexpr int64_t kStripWidth = 128;

// A strip's rows are too short for the hardware's prefetcher, so this load also prefetches a later
// row.
HWY_INLINE Vec LoadDownStrip(Block strip, int64_t row, Lanes lanes) {
  constexpr int64_t kRowsAhead = 8;
  hwy::Prefetch(strip.At(row + kRowsAhead, lanes.first).as<char>());
  return Load(strip.At(row), lanes);
}

// into[col] += the sum over `rows` of term(row, lanes), for a strip of `cols` columns.
template <typename Term>
HWY_INLINE void AddColumnSums(int64_t rows, int64_t cols, Block into, op::Write write, Term term) {
  float sums[kStripWidth] = {};
  for (int64_t row = 0; row < rows; ++row) {
    ForEachVector(
        cols, [&](Lanes at) HWY_ATTR { Store(hn::Add(Load(sums, at), term(row, at)), sums, at); });
  }
  ForEachVector(cols, [&](Lanes at) HWY_ATTR { AddTo(Load(sums, at), into, at, write); });
}

}  // namespace lockstep::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif  // LOCKSTEP_SIMD_INL_H_
