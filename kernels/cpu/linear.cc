// Linear layers and their activation.
#include <algorithm>
#include <optional>

#include "base/status_macros.h"
#include "kernels/cpu/gemm.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/linear.cc"
#include "hwy/foreach_target.h"  // Must come before simd-inl.h.
#include "kernels/cpu/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace lockstep::cpu::HWY_NAMESPACE {
namespace {

using Strip = TiledProduct::Strip;

// The bias and the activation are applied as a strip is stored.
absl::Status Linear(const op::Linear& op, const Team& team) {
  RETURN_IF_ERROR(team.Require(TiledProduct::kScratch));
  const TiledProduct product({op.x}, {op.weight, op.layout == op::WeightLayout::kOutIn},
                             op.x.rows(), op.y.cols(), op.x.cols(), team.threads());
  const auto store = [&]<typename T>(const Strip& strip, T) HWY_ATTR {
    const T* bias = Block(op.bias).At(0, strip.col).as<T>();
    for (int64_t row = 0; row < strip.rows; ++row) {
      const float* values = strip.values.At(row).as<float>();
      T* y = Block(op.y).At(strip.row + row, strip.col).as<T>();
      T* activated = Block(op.activated).At(strip.row + row, strip.col).as<T>();
      ForEachVector(strip.cols, [=](Lanes at) HWY_ATTR {
        const Vec stored =
            Store(bias ? hn::Add(Load(values, at), Load(bias, at)) : Load(values, at), y, at);
        if (activated) Store(hn::Mul(stored, GeluGate(stored)), activated, at);
      });
    }
  };
  team.ForEachTask(product.tiles(), [&](int64_t index, Scratch scratch) HWY_ATTR {
    product.Compute(index, {op.y, op.activated}, scratch, [&](const Strip& strip) HWY_ATTR {
      WithType(op.y.dtype(), [&](auto type) HWY_ATTR { store(strip, type); });
    });
  });
  return absl::OkStatus();
}

void AddStrip(const Strip& strip, Block sum, op::Write write) {
  for (int64_t row = 0; row < strip.rows; ++row) {
    const float* values = strip.values.At(row).as<float>();
    const Block to = sum.At(strip.row + row, strip.col);
    ForEachVector(strip.cols, [=](Lanes at) HWY_ATTR { AddTo(Load(values, at), to, at, write); });
  }
}

// The three gradients are independent, so their tasks share one parallel loop. The bias's are the
// shortest, and go last to fill the gaps.
absl::Status LinearBackward(const op::LinearBackward& op, const Team& team) {
  RETURN_IF_ERROR(team.Require(TiledProduct::kScratch));
  const int64_t tokens = op.d_y.rows();
  const int64_t out = op.d_y.cols();
  const bool in_out = op.layout == op::WeightLayout::kInOut;
  std::optional<TiledProduct> d_weight, d_x;
  if (op.d_weight) {
    d_weight.emplace(Transposed(in_out ? op.x : op.d_y), Factor{in_out ? op.d_y : op.x},
                     op.d_weight.rows(), op.d_weight.cols(), tokens, team.threads());
  }
  if (op.d_x) {
    d_x.emplace(Factor{op.d_y}, Factor{op.weight, in_out}, tokens, op.d_x.cols(), out,
                team.threads());
  }
  const int64_t d_x_tiles = d_x ? d_x->tiles() : 0;
  const int64_t d_weight_tiles = d_weight ? d_weight->tiles() : 0;
  const int64_t strips = op.d_bias ? CeilDiv(out, kStripWidth) : 0;

  team.ForEachTask(d_x_tiles + d_weight_tiles + strips, [&](int64_t task,
                                                            Scratch scratch) HWY_ATTR {
    if (d_x && task < d_x_tiles) {
      return d_x->Compute(task, {op.d_x}, scratch, [&](const Strip& strip) HWY_ATTR {
        Convert(strip.values, Block(op.d_x).At(strip.row, strip.col), strip.rows, strip.cols);
      });
    }
    task -= d_x_tiles;
    if (d_weight && task < d_weight_tiles) {
      return d_weight->Compute(task, {op.d_weight}, scratch, [&](const Strip& strip) HWY_ATTR {
        AddStrip(strip, op.d_weight, op.write);
      });
    }
    const int64_t col = (task - d_weight_tiles) * kStripWidth;
    const Block d_y = Block(op.d_y).At(0, col);
    AddColumnSums(tokens, std::min(kStripWidth, out - col), Block(op.d_bias).At(0, col), op.write,
                  [=](int64_t row, Lanes at) HWY_ATTR { return LoadDownStrip(d_y, row, at); });
  });
  return absl::OkStatus();
}

Factor FactorOf(const op::Columns& columns) {
  return {Block(columns.matrix).At(0, columns.first), columns.transposed};
}

absl::Status MatMul(const op::MatMul& op, const Team& team) {
  RETURN_IF_ERROR(team.Require(TiledProduct::kScratch));
  const TiledProduct product(FactorOf(op.a), FactorOf(op.b), op.c.rows(), op.c.cols(), op.a.cols(),
                             team.threads());
  const Block c = FactorOf(op.c).block;
  team.ForEachTask(product.tiles(), [&](int64_t index, Scratch scratch) HWY_ATTR {
    product.Compute(index, {c}, scratch, [&](const Strip& strip) HWY_ATTR {
      const Vec scale = Splat(op.scale);
      for (int64_t row = 0; row < strip.rows; ++row) {
        const float* values = strip.values.At(row).as<float>();
        const Block to = c.At(strip.row + row, strip.col);
        ForEachVector(strip.cols, [&](Lanes at) HWY_ATTR {
          AddTo(hn::Mul(Load(values, at), scale), to, at, op.write);
        });
      }
    });
  });
  return absl::OkStatus();
}

absl::Status Gelu(const op::Gelu& op, const Team& team) {
  team.ForEachRow(op.y, [&](int64_t row) HWY_ATTR {
    const Block y = Block(op.y).At(row), activated = Block(op.activated).At(row);
    ForEachVector(op.y.cols(), [=](Lanes at) HWY_ATTR {
      const Vec value = Load(y, at);
      Store(hn::Mul(value, GeluGate(value)), activated, at);
    });
  });
  return absl::OkStatus();
}

absl::Status GeluBackward(const op::GeluBackward& op, const Team& team) {
  if (!op.d_bias) {
    // With no column sums to take, whole rows are the faster way through memory.
    team.ForEachRow(op.y, [&](int64_t row) HWY_ATTR {
      const Block y = Block(op.y).At(row), gradient = Block(op.gradient).At(row);
      ForEachVector(op.y.cols(), [=](Lanes at) HWY_ATTR {
        Store(hn::Mul(Load(gradient, at), GeluSlope(Load(y, at))), gradient, at);
      });
    });
    return absl::OkStatus();
  }
  team.ForEachRange(op.y.cols(), kStripWidth, [&](int64_t col, int64_t cols) HWY_ATTR {
    const Block y = Block(op.y).At(0, col), gradient = Block(op.gradient).At(0, col);
    AddColumnSums(op.y.rows(), cols, Block(op.d_bias).At(0, col), op.write,
                  [=](int64_t row, Lanes at) HWY_ATTR {
                    const Vec slope = GeluSlope(LoadDownStrip(y, row, at));
                    return Store(hn::Mul(LoadDownStrip(gradient, row, at), slope), gradient.At(row),
                                 at);
                  });
  });
  return absl::OkStatus();
}

}  // namespace
}  // namespace lockstep::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace lockstep::cpu {

LOCKSTEP_DISPATCH_OP(Linear)
LOCKSTEP_DISPATCH_OP(LinearBackward)
LOCKSTEP_DISPATCH_OP(MatMul)
LOCKSTEP_DISPATCH_OP(Gelu)
LOCKSTEP_DISPATCH_OP(GeluBackward)

absl::Status Run(const op::LinearGeluBackward& op, const Team& team) {
  RETURN_IF_ERROR(Run(op.linear, team));
  return Run(op.gelu, team);
}

}  // namespace lockstep::cpu
#endif
