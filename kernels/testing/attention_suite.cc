// Attention against a scalar version in double that holds every score.
#include <cmath>

#include "kernels/testing/op_fixture.h"

namespace lockstep {
namespace {

struct Shape {
  int64_t sequences, length, heads, width;
  int64_t group = 1;
};

struct Reference {
  Matrix y, log_sum_exp, d_qkv;
};

void AttendOneQuery(const Shape& shape, const Matrix& qkv, const Matrix& d_y, int64_t token,
                    int64_t head, Reference& out) {
  const int64_t position = token % shape.length, start = token - position;
  const int64_t q = head * shape.width, k = d_y.cols + head / shape.group * shape.width,
                v = k + d_y.cols / shape.group;
  const double scale = 1 / std::sqrt(shape.width);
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
  out.log_sum_exp(token / shape.length * shape.heads + head, position) = std::log(total);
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

TEST_P(OpTest, AttentionAndItsGradientMatchTheDefinition) {
  std::vector<Shape> shapes = {{1, 1, 1, 1},   {3, 7, 3, 5},      {2, 32, 2, 24},
                               {1, 267, 2, 3}, {1, 131, 6, 4, 3}, {2, 5, 2, 9, 2}};
  if (fast()) shapes.push_back({2, 300, 2, 64});
  for (const Shape shape : shapes) {
    const int64_t tokens = shape.sequences * shape.length, width = shape.heads * shape.width;
    const Matrix qkv = Random(tokens, width + 2 * width / shape.group), d_y = Random(tokens, width);
    const op::Attention forward = {
        Put(qkv), shape.length, shape.heads, Output(tokens, width),
        Output(shape.sequences * shape.heads, shape.length, DType::kF32)};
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
    EXPECT_TRUE(
        Matches(forward.log_sum_exp, want.log_sum_exp, SumSlack(shape.length + shape.width)));
    EXPECT_TRUE(Matches(backward.d_qkv, want.d_qkv, slack * std::sqrt(shape.group)));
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
