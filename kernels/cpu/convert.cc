// Ops that move, fill or scale values, and the sum for reductions.
#include "kernels/cpu/convert.h"

#include <bit>
#include <cstring>

#include "kernels/cpu/sum.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/convert.cc"
#include "hwy/foreach_target.h"  // Must come before simd-inl.h.
#include "kernels/cpu/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace lockstep::cpu::HWY_NAMESPACE {
namespace {

// Every GEMM operand passes through here, so each pair of types gets a loop with no branch.
template <typename From, typename To>
void ConvertRows(Block from, Block to, int64_t rows, int64_t cols) {
  const From* source = from.as<From>();
  To* target = to.as<To>();
  for (int64_t row = 0; row < rows; ++row, source += from.stride(), target += to.stride())
    ForEachVector(cols, [=](Lanes at) HWY_ATTR { Store(Load(source, at), target, at); });
}

void ConvertBlock(Block from, Block to, int64_t rows, int64_t cols) {
  WithType(from.dtype(), [&]<typename From>(From) HWY_ATTR {
    WithType(to.dtype(),
             [&]<typename To>(To) HWY_ATTR { ConvertRows<From, To>(from, to, rows, cols); });
  });
}

void Sum(std::span<const Tensor> terms, Tensor sum) {
  ForEachVector(sum.size(), [=](Lanes at) HWY_ATTR {
    Vec total = Load(terms.front(), at);
    for (const Tensor& term : terms.subspan(1)) total = hn::Add(total, Load(term, at));
    Store(total, sum, at);
  });
}

absl::Status Scale(const op::Scale& op, const Team& team) {
  const float factor = op.factor;
  team.ForEachRow(op.values, [&](int64_t row) HWY_ATTR {
    const Block values = Block(op.values).At(row);
    ForEachVector(op.values.cols(), [=](Lanes at) HWY_ATTR {
      Store(hn::Mul(Load(values, at), Splat(factor)), values, at);
    });
  });
  return absl::OkStatus();
}

absl::Status Fill(const op::Fill& op, const Team& team) {
  team.ForEachRange(op.tensor.size(), Team::kElementsPerTask,
                    [&](int64_t first, int64_t count) HWY_ATTR {
                      const Tensor part = op.tensor.Elements(first, count);
                      // memset does not read the cache lines before it writes them.
                      if (std::bit_cast<uint32_t>(op.value) == 0)
                        return void(std::memset(part.data(), 0, part.bytes()));
                      const Vec value = Splat(op.value);
                      ForEachVector(count, [&](Lanes at) HWY_ATTR { Store(value, part, at); });
                    });
  return absl::OkStatus();
}

}  // namespace
}  // namespace lockstep::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace lockstep::cpu {

HWY_EXPORT(ConvertBlock);
void Convert(Block from, Block to, int64_t rows, int64_t cols) {
  HWY_DYNAMIC_DISPATCH(ConvertBlock)(from, to, rows, cols);
}

HWY_EXPORT(Sum);
void SumInOrder(std::span<const Tensor> terms, Tensor sum) {
  HWY_DYNAMIC_DISPATCH(Sum)(terms, sum);
}

LOCKSTEP_DISPATCH_OP(Scale)
LOCKSTEP_DISPATCH_OP(Fill)

absl::Status Run(const op::Cast& op, const Team& team) {
  team.ForEachRange(op.from.size(), Team::kElementsPerTask, [&](int64_t first, int64_t count) {
    Convert(op.from.Elements(first, count), op.to.Elements(first, count), 1, count);
  });
  return absl::OkStatus();
}

absl::Status Run(const op::Add& op, const Team& team) {
  team.ForEachRange(op.sum.size(), Team::kElementsPerTask, [&](int64_t first, int64_t count) {
    const Tensor terms[] = {op.sum.Elements(first, count), op.term.Elements(first, count)};
    SumInOrder(terms, terms[0]);
  });
  return absl::OkStatus();
}

absl::Status Run(const op::Copy& op, const Team& team) {
  CHECK_EQ(op.from.bytes(), op.to.bytes());
  team.ForEachRange(op.from.bytes(), 1 << 20, [&](int64_t first, int64_t count) {
    std::memcpy(static_cast<char*>(op.to.data()) + first,
                static_cast<char*>(op.from.data()) + first, count);
  });
  return absl::OkStatus();
}

}  // namespace lockstep::cpu
#endif
