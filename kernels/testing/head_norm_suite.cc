// The RMS norm of query and key heads, against its definition in double.
#include <cmath>

#include "kernels/testing/op_fixture.h"

namespace lockstep {
namespace {

constexpr float kEpsilon = 0.25F;  // Large, so that leaving it out shows.

struct HeadNormShape {
  int64_t tokens, heads, kv_heads, width;

  int64_t cols() const { return (heads + 2 * kv_heads) * width; }
  Workload workload(DType dtype) const {
    return {.dtype = dtype, .sequences = tokens, .length = 1, .heads = heads, .head_width = width};
  }
};

// The widths of real models, ragged ones, one that is more than a warp loads at once, and enough
// tokens to reach each back end's limit on bands.
constexpr HeadNormShape kShapes[] = {{1, 1, 1, 1},   {13, 6, 2, 21},  {9, 12, 3, 64},
                                     {5, 2, 2, 80},  {11, 8, 2, 128}, {6, 3, 1, 256},
                                     {5, 2, 1, 531}, {1543, 1, 1, 8}};

struct Reference {
  Matrix y, statistics, d_qkv, d_query_gain, d_key_gain;
};

// The input's gradient comes from finite differences, so it shares no formula with the kernels.
Reference Define(const HeadNormShape& shape, const Matrix& qkv, const Matrix& query_gain,
                 const Matrix& key_gain, const Matrix& d_y, double old_gradient) {
  const int64_t width = shape.width;
  Reference want = {qkv, Matrix(shape.tokens, shape.heads + shape.kv_heads), d_y,
                    Matrix(1, width, old_gradient), Matrix(1, width, old_gradient)};
  for (int64_t t = 0; t < shape.tokens; ++t) {
    for (int64_t head = 0; head < shape.heads + shape.kv_heads; ++head) {
      const Matrix& gain = head < shape.heads ? query_gain : key_gain;
      Matrix& d_gain = head < shape.heads ? want.d_query_gain : want.d_key_gain;
      double squares = 0, dot = 0;
      for (int64_t c = 0, col = head * width; c < width; ++c, ++col) {
        squares += qkv(t, col) * qkv(t, col);
        dot += qkv(t, col) * gain(0, c) * d_y(t, col);
      }
      const double rms = std::sqrt(squares / width + kEpsilon);
      want.statistics(t, head) = 1 / rms;
      for (int64_t c = 0, col = head * width; c < width; ++c, ++col) {
        const double x = qkv(t, col);
        // The head's sum of y d_y, with this element moved.
        const auto objective = [&](double by) {
          return (dot + by * gain(0, c) * d_y(t, col)) /
                 std::sqrt((squares - x * x + (x + by) * (x + by)) / width + kEpsilon);
        };
        want.y(t, col) = x / rms * gain(0, c);
        want.d_qkv(t, col) = (objective(1e-5) - objective(-1e-5)) / 2e-5;
        d_gain(0, c) += x / rms * d_y(t, col);
      }
    }
  }
  return want;
}

TEST_P(OpTest, HeadNormAndItsGradientsMatchTheDefinition) {
  for (const HeadNormShape& shape : kShapes) {
    const auto [tokens, heads, kv_heads, width] = shape;
    SCOPED_TRACE(testing::Message() << "head width " << width);
    OpenStream(shape.workload(dtype()));
    const Matrix qkv = Random(tokens, shape.cols(), 2, 1), d_y = Random(tokens, shape.cols());
    const Matrix query_gain = Random(1, width), key_gain = Random(1, width);
    const Reference want = Define(shape, qkv, query_gain, key_gain, d_y, /*old_gradient=*/3);
    const op::HeadNorm forward = {.qkv = Put(qkv),
                                  .heads = heads,
                                  .kv_heads = kv_heads,
                                  .query_gain = Put(query_gain),
                                  .key_gain = Put(key_gain),
                                  .epsilon = kEpsilon,
                                  .y = Output(tokens, shape.cols()),
                                  .statistics = Output(tokens, heads + kv_heads, DType::kF32)};
    Run(forward);
    EXPECT_TRUE(Matches(forward.y, want.y, SumSlack(16)));
    EXPECT_TRUE(Matches(forward.statistics, want.statistics, SumSlack(1)));
    Run(op::Fill{forward.y,
                 NAN});  // A model rotates y in place, so the backward pass cannot use it.
    for (const DType gradient : GradientDtypes()) {
      const op::HeadNormBackward backward = {forward, Put(d_y), Put(Matrix(1, width, 3), gradient),
                                             Put(Matrix(1, width, 3), gradient)};
      Run(backward);
      EXPECT_TRUE(Matches(backward.gradient, want.d_qkv, SumSlack(16)));
      EXPECT_TRUE(Matches(backward.d_query_gain, want.d_query_gain, SumSlack(tokens * heads)));
      EXPECT_TRUE(Matches(backward.d_key_gain, want.d_key_gain, SumSlack(tokens * kv_heads)));
    }
  }
}

// The gradients that are set start as NaN, so it shows if one is read.
TEST_P(OpTest, HeadNormGainsCanBeSetOrFrozen) {
  for (const HeadNormShape& shape : {HeadNormShape{13, 4, 2, 24}, {3, 2, 1, 300}}) {
    const auto [tokens, heads, kv_heads, width] = shape;
    OpenStream(shape.workload(dtype()));
    const op::HeadNorm forward = {Put(Random(tokens, shape.cols())),
                                  heads,
                                  kv_heads,
                                  Put(Random(1, width)),
                                  Put(Random(1, width)),
                                  kEpsilon,
                                  Output(tokens, shape.cols()),
                                  Output(tokens, heads + kv_heads, DType::kF32)};
    const Matrix d_y = Random(tokens, shape.cols());
    const op::HeadNormBackward added = {forward, Put(d_y), Put(Matrix(1, width)),
                                        Put(Matrix(1, width))};
    Run(forward);
    Run(added);
    for (const bool queries : {false, true}) {
      for (const bool keys : {false, true}) {
        // Leaves other partial sums in the workspace, so a stale one shows.
        Run(op::HeadNormBackward{forward, Put(Random(tokens, shape.cols())), Output(1, width),
                                 Output(1, width)});
        const op::HeadNormBackward set = {forward, Put(d_y), queries ? Output(1, width) : Tensor(),
                                          keys ? Output(1, width) : Tensor(), op::Write::kSet};
        Run(set);
        EXPECT_TRUE(AbsentOrEqual(set.gradient, added.gradient));
        EXPECT_TRUE(AbsentOrEqual(set.d_query_gain, added.d_query_gain));
        EXPECT_TRUE(AbsentOrEqual(set.d_key_gain, added.d_key_gain));
      }
    }
  }
}

// The loss scaler finds an overflow in the gradients, so one must get there.
TEST_P(OpTest, AnInfinityInAHeadReachesItsResultsAndNoOtherHeads) {
  constexpr int64_t kWidth = 8;
  Matrix qkv = Random(1, 4 * kWidth);
  qkv(0, kWidth) = kInf;  // In the second query head.
  const Tensor gain = Put(Random(1, kWidth));
  const op::HeadNorm forward = {
      Put(qkv), 2, 1, gain, gain, kEpsilon, Output(1, qkv.cols), Output(1, 3, DType::kF32)};
  const op::HeadNormBackward backward = {forward, Put(Random(1, qkv.cols))};
  Run(forward);
  Run(backward);
  for (const Matrix& result : {Get(forward.y), Get(backward.gradient)}) {
    EXPECT_FALSE(std::isfinite(result(0, kWidth)));
    for (int64_t col = 0; col < qkv.cols; ++col)
      EXPECT_TRUE(col / kWidth == 1 || std::isfinite(result(0, col))) << col;
  }
}

}  // namespace
}  // namespace lockstep
