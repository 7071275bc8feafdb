// Two ops that work on pairs of values: SwiGLU or GeGLU, and rotary position embeddings.
#include <cstdint>

#include "kernels/positions.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/gate_and_rotate.cc"
#include "hwy/foreach_target.h"  // Must come before simd-inl.h.
#include "kernels/cpu/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace lockstep::cpu::HWY_NAMESPACE {
namespace {

HWY_INLINE Vec Sigmoid(Vec x) { return hn::Div(Splat(1), hn::Add(Splat(1), Exp(hn::Neg(x)))); }

absl::Status SwiGlu(const op::SwiGlu& op, const Team& team) {
  const int64_t width = op.y.cols();
  const bool gelu = op.gelu;
  team.ForEachRow(op.y, [&](int64_t row) HWY_ATTR {
    const Block gates = Block(op.gate_up).At(row), ups = gates.At(0, width),
                y = Block(op.y).At(row);
    ForEachVector(width, [=](Lanes at) HWY_ATTR {
      const Vec gate = Load(gates, at);
      const Vec open = gelu ? GeluGate(gate) : Sigmoid(gate);
      Store(hn::Mul(hn::Mul(gate, open), Load(ups, at)), y, at);
    });
  });
  return absl::OkStatus();
}

absl::Status SwiGluBackward(const op::SwiGluBackward& op, const Team& team) {
  const int64_t width = op.d_y.cols();
  const bool gelu = op.gelu;
  team.ForEachRow(op.d_y, [&](int64_t row) HWY_ATTR {
    const Block gates = Block(op.gate_up).At(row), ups = gates.At(0, width),
                d_ys = Block(op.d_y).At(row);
    const Block d_gates = Block(op.d_gate_up).At(row), d_ups = d_gates.At(0, width);
    ForEachVector(width, [=](Lanes at) HWY_ATTR {
      const Vec gate = Load(gates, at), d_y = Load(d_ys, at);
      const Vec open = gelu ? GeluGate(gate) : Sigmoid(gate);
      const Vec slope =
          gelu ? GeluSlope(gate) : hn::MulAdd(gate, hn::NegMulAdd(open, open, open), open);
      Store(hn::Mul(hn::Mul(d_y, slope), Load(ups, at)), d_gates, at);
      Store(hn::Mul(d_y, hn::Mul(gate, open)), d_ups, at);
    });
  });
  return absl::OkStatus();
}

absl::Status Rotate(const op::Rotate& op, const Team& team) {
  const int64_t half = op.angles.cols() / 2;
  const float direction = op.backward ? -1 : 1;
  const Positions positions(op.documents, op.values.rows(), op.angles.rows());
  team.ForEachRow(op.values, [&](int64_t row) HWY_ATTR {
    const float* cosines = Block(op.angles).At(positions.Of(row)).as<float>();
    for (int64_t head = 0; head < op.heads; ++head) {
      const Block firsts = Block(op.values).At(row, 2 * half * head), seconds = firsts.At(0, half);
      ForEachVector(half, [=](Lanes at) HWY_ATTR {
        const Vec cosine = Load(cosines, at),
                  sine = hn::Mul(Load(cosines + half, at), Splat(direction));
        const Vec first = Load(firsts, at), second = Load(seconds, at);
        Store(hn::NegMulAdd(second, sine, hn::Mul(first, cosine)), firsts, at);
        Store(hn::MulAdd(first, sine, hn::Mul(second, cosine)), seconds, at);
      });
    }
  });
  return absl::OkStatus();
}

}  // namespace
}  // namespace lockstep::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace lockstep::cpu {

LOCKSTEP_DISPATCH_OP(SwiGlu)
LOCKSTEP_DISPATCH_OP(SwiGluBackward)
LOCKSTEP_DISPATCH_OP(Rotate)

}  // namespace lockstep::cpu
#endif
