// Backward ops that leave out the gradients of frozen parameters. Each test runs an op with all its
// gradients, and then with every subset of them, whose results must be the same.
#include "kernels/testing/op_fixture.h"

namespace lockstep {
namespace {

// Returns `gradient` if bit number `index` of `subset` is set, and otherwise an absent tensor.
Tensor IfIn(int subset, int index, Tensor gradient) {
  return (subset >> index & 1) != 0 ? gradient : Tensor();
}

TEST_P(OpTest, LinearBackwardComputesAnySubsetOfItsGradients) {
  constexpr int64_t kTokens = 35, kIn = 24, kOut = 139;
  const Tensor x = Put(Random(kTokens, kIn)), d_y = Put(Random(kTokens, kOut));
  for (const auto layout : {op::WeightLayout::kInOut, op::WeightLayout::kOutIn}) {
    const Tensor weight =
        Put(layout == op::WeightLayout::kInOut ? Random(kIn, kOut) : Random(kOut, kIn));
    const auto run = [&](int subset) {
      const op::LinearBackward op = {
          .x = IfIn(subset, 0, x),
          .weight = weight,
          .layout = layout,
          .d_y = d_y,
          .d_x = IfIn(subset, 1, Output(kTokens, kIn)),
          .d_weight = IfIn(subset, 0, Output(weight.rows(), weight.cols())),
          .d_bias = IfIn(subset, 2, Output(1, kOut)),
          .write = op::Write::kSet};
      Run(op);
      return op;
    };
    const op::LinearBackward all = run(0b111);
    for (int subset = 0; subset < 0b111; ++subset) {
      const op::LinearBackward some = run(subset);
      EXPECT_TRUE(AbsentOrEqual(some.d_x, all.d_x)) << subset;
      EXPECT_TRUE(AbsentOrEqual(some.d_weight, all.d_weight)) << subset;
      EXPECT_TRUE(AbsentOrEqual(some.d_bias, all.d_bias)) << subset;
    }
  }
}

TEST_P(OpTest, LinearGeluBackwardComputesAnySubsetOfItsGradients) {
  CheckFrozenLinearGelu(/*width=*/139);
}

// The last width is too much for the GPU's one-pass kernel.
TEST_P(OpTest, AFrozenGainOrShiftLeavesTheNormsOtherGradients) {
  OpenStream({.dtype = dtype(), .sequences = 1, .length = 37, .head_width = 1, .widest = 4104});
  for (const auto [tokens, width] : {std::pair{37, 139}, {3, 4104}}) {
    const Tensor gain = Put(Random(1, width)), d_y = Put(Random(tokens, width));
    const op::ResidualNorm forward = {.x = Put(Random(tokens, width)),
                                      .gain = gain,
                                      .shift = gain,
                                      .y = Output(tokens, width),
                                      .statistics = Output(tokens, 2, DType::kF32)};
    Run(forward);
    const auto run = [&](int subset, Tensor gradient) {
      const op::NormBackward op = {.x = forward.x,
                                   .statistics = forward.statistics,
                                   .gain = gain,
                                   .d_y = gradient,
                                   .d_x = Output(tokens, width),
                                   .d_gain = IfIn(subset, 0, Output(1, width)),
                                   .d_shift = IfIn(subset, 1, Output(1, width)),
                                   .write = op::Write::kSet,
                                   .centered = true};
      Run(op);
      return op;
    };
    const op::NormBackward all = run(0b11, d_y);
    for (int subset = 0; subset < 0b11; ++subset) {
      run(0b11, forward.y);  // Leaves other partial sums in the workspace, so a stale one shows.
      const op::NormBackward some = run(subset, d_y);
      EXPECT_TRUE(AbsentOrEqual(some.d_x, all.d_x)) << subset;
      EXPECT_TRUE(AbsentOrEqual(some.d_gain, all.d_gain)) << subset;
      EXPECT_TRUE(AbsentOrEqual(some.d_shift, all.d_shift)) << subset;
    }
  }
}

TEST_P(OpTest, EitherEmbeddingTableMayBeFrozen) {
  constexpr int64_t kLength = 3, kWidth = 13;
  const Tensor ids = PutIntegers({1, 0, 1, 3, 3, 0}), order = PutIntegers({1, 5, 0, 2, 3, 4});
  const Tensor d_y = Put(Random(2 * kLength, kWidth));
  for (const DType gradient : GradientDtypes()) {
    const auto run = [&](int subset) {
      const op::EmbeddingBackward op = {
          .ids = ids,
          .order = order,
          .length = kLength,
          .range = {0, 4},
          .d_y = d_y,
          .d_table = IfIn(subset, 0, Output(4, kWidth, gradient)),
          .d_positions = IfIn(subset, 1, Output(kLength, kWidth, gradient)),
          .table_write = op::Write::kSet,
          .positions_write = op::Write::kSet};
      Run(op);
      return op;
    };
    const op::EmbeddingBackward all = run(0b11);
    for (int subset = 0; subset < 0b11; ++subset) {
      const op::EmbeddingBackward some = run(subset);
      EXPECT_TRUE(AbsentOrEqual(some.d_table, all.d_table)) << subset;
      EXPECT_TRUE(AbsentOrEqual(some.d_positions, all.d_positions)) << subset;
    }
  }
}

}  // namespace

void OpTest::CheckFrozenLinearGelu(int64_t width) {
  constexpr int64_t kTokens = 35, kOut = 16;
  const Tensor x = Put(Random(kTokens, width)), weight = Put(Random(width, kOut)),
               d_y = Put(Random(kTokens, kOut)), y = Put(Random(kTokens, width));
  const auto run = [&](int subset) {
    const Tensor d_x = Output(kTokens, width);
    const op::LinearGeluBackward op = {
        .linear = {.x = IfIn(subset, 0, x),
                   .weight = weight,
                   .d_y = d_y,
                   .d_x = d_x,
                   .d_weight = IfIn(subset, 0, Output(width, kOut)),
                   .write = op::Write::kSet},
        .gelu = {y, d_x, IfIn(subset, 1, Output(1, width)), op::Write::kSet}};
    Run(op);
    return op;
  };
  const op::LinearGeluBackward all = run(0b11);
  for (int subset = 0; subset < 0b11; ++subset) {
    const op::LinearGeluBackward some = run(subset);
    EXPECT_TRUE(AbsentOrEqual(some.gelu.gradient, all.gelu.gradient)) << subset;
    EXPECT_TRUE(AbsentOrEqual(some.linear.d_weight, all.linear.d_weight)) << subset;
    EXPECT_TRUE(AbsentOrEqual(some.gelu.d_bias, all.gelu.d_bias)) << subset;
  }
}

}  // namespace lockstep
