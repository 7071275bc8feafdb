// Attention against a scalar version in double that holds every score.
#include <cmath>

#include "kernels/testing/op_fixture.h"

namespace lockstep {
namespace {

struct Reference {
  Matrix y, log_sum_exp, d_qkv;
};

// Returns the first token that `token` sees.
int64_t FirstKey(const AttentionCase& shape, int64_t token) {
  int64_t first = token - token % shape.length;
  for (const int64_t offset : shape.offsets) first = offset <= token ? offset : first;
  return shape.window > 0 ? std::max(first, token - shape.window + 1) : first;
}

void AttendOneQuery(const AttentionCase& shape, const Matrix& qkv, const Matrix& d_y, int64_t token,
                    int64_t head, Reference& out) {
  const int64_t start = FirstKey(shape, token), position = token - start;
  const int64_t q = head * shape.width, k = d_y.cols + head / shape.group * shape.width,
                v = k + d_y.cols / shape.group;
  const double scale = shape.scale != 0 ? shape.scale : 1 / std::sqrt(shape.width);
  std::vector<double> p(position + 1), d_p(position + 1);
  double total = 0;
  double expected = 0;
  for (int64_t j = 0; j <= position; ++j) {
    for (int64_t c = 0; c < shape.width; ++c) {
      p[j] += qkv(token, q + c) * qkv(start + j, k + c) * scale;
      d_p[j] += d_y(token, q + c) * qkv(start + j, v + c);
    }
    p[j] = std::exp(p[j]);
    total += p[j];
    expected += p[j] * d_p[j];
  }
  out.log_sum_exp(token / shape.length * shape.heads + head, token % shape.length) =
      std::log(total);
  for (int64_t j = 0; j <= position; ++j) {
    const double d_score = p[j] / total * (d_p[j] - expected / total) * scale;
    for (int64_t c = 0; c < shape.width; ++c) {
      out.y(token, q + c) += p[j] / total * qkv(start + j, v + c);
      out.d_qkv(token, q + c) += d_score * qkv(start + j, k + c);
      out.d_qkv(start + j, k + c) += d_score * qkv(token, q + c);
      out.d_qkv(start + j, v + c) += p[j] / total * d_y(token, q + c);
    }
  }
}

}  // namespace

void OpTest::CheckAttention(const AttentionCase& shape) {
  const int64_t tokens = shape.sequences * shape.length, width = shape.heads * shape.width;
  const Matrix qkv = Random(tokens, width + 2 * width / shape.group), d_y = Random(tokens, width);
  const op::Attention forward = {
      Put(qkv),
      shape.length,
      shape.heads,
      Output(tokens, width),
      Output(shape.sequences * shape.heads, shape.length, DType::kF32),
      shape.scale,
      shape.window,
      {shape.offsets.empty() ? Tensor() : PutIntegers(shape.offsets), shape.longest}};
  const op::AttentionBackward backward = {forward, Put(d_y), Output(tokens, qkv.cols)};
  Run(forward);
  Run(backward);

  Reference want = {
      {tokens, width}, {shape.sequences * shape.heads, shape.length}, {tokens, qkv.cols}};
  for (int64_t token = 0; token < tokens; ++token) {
    for (int64_t head = 0; head < shape.heads; ++head)
      AttendOneQuery(shape, qkv, d_y, token, head, want);
  }
  // Probabilities and score gradients may be rounded, and they weigh values of up to about 4.
  const double slack = SumSlack(shape.length + shape.width) + 4 * UnitRoundoff(dtype());
  EXPECT_TRUE(Matches(forward.y, want.y, slack));
  EXPECT_TRUE(Matches(forward.log_sum_exp, want.log_sum_exp, SumSlack(shape.length + shape.width)));
  const double from_y = shape.fused ? 4 * UnitRoundoff(dtype()) : 0;
  EXPECT_TRUE(Matches(backward.d_qkv, want.d_qkv, (slack + from_y) * std::sqrt(shape.group)));
}

namespace {

TEST_P(OpTest, AttentionAndItsGradientMatchTheDefinition) {
  std::vector<AttentionCase> shapes = {{1, 1, 1, 1},   {3, 7, 3, 5},      {2, 32, 2, 24},
                                       {1, 267, 2, 3}, {1, 131, 6, 4, 3}, {2, 5, 2, 9, 2},
                                       {1, 129, 1, 2}};
  if (large_shapes()) shapes.push_back({2, 300, 2, 64});
  for (const AttentionCase& shape : shapes) CheckAttention(shape);
}

TEST_P(OpTest, AttentionTakesAScale) { CheckAttention({2, 19, 2, 9, 2, /*scale=*/0.125F}); }

// The windows are shorter than a vector, about one chunk, longer than two, and too long to matter.
TEST_P(OpTest, AQuerySeesOnlyItsWindow) {
  for (const int64_t window : {1, 5, 64, 131, 267}) CheckAttention({1, 267, 2, 3, 2, 0, window});
}

TEST_P(OpTest, AQuerySeesOnlyItsOwnDocument) {
  for (const int64_t window : {0, 7}) {
    CheckAttention({2, 150, 2, 5, 2, 0, window,
                    /*offsets=*/{0, 0, 1, 9, 140, 150, 150, 217, 300, 300}, /*longest=*/131});
  }
}

TEST_P(OpTest, AttentionScoresMayExceedModelPrecision) {
  Matrix qkv(2, 3);
  qkv.values = {512, 512, 3, 512, 256, 5};  // Scores of 2^18 and 2^17.
  const op::Attention op = {Put(qkv), 2, 1, Output(2, 1), Output(1, 2, DType::kF32)};
  Run(op);
  EXPECT_THAT(Get(op.y).values, testing::ElementsAre(3, 3));
}

// At head width 2 the scale is no power of two, so a score's rounding must be the same both ways.
TEST_P(OpTest, ASaturatedQueryPassesAllItsGradientToOneValue) {
  Matrix qkv(2, 6);
  qkv.values = {768, 0, 640, 0, 3, 3, 768, 0, 256, 0, 5, 5};
  const op::Attention forward = {Put(qkv), 2, 1, Output(2, 2), Output(1, 2, DType::kF32)};
  const op::AttentionBackward backward = {forward, Put(Matrix(2, 2, 1)), Output(2, 6)};
  Run(forward);
  Run(backward);
  EXPECT_THAT(Get(backward.d_qkv).values, testing::ElementsAre(0, 0, 0, 0, 2, 2, 0, 0, 0, 0, 0, 0));
}

TEST_P(OpTest, AttentionDoesNotHideANan) {
  Matrix qkv = Random(20, 12);
  qkv(3, 5) = kNan;  // In a key.
  const op::Attention op = {Put(qkv), 20, 1, Output(20, 4), Output(1, 20, DType::kF32)};
  Run(op);
  EXPECT_THAT(Get(op.y.Rows(3, 17)).values, testing::Each(testing::IsNan()));
}

}  // namespace
}  // namespace lockstep
