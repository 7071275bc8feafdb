// GELU alone and as a gate, gains that are stored less an offset, and scaling.
#include <cmath>
#include <numbers>

#include "kernels/testing/op_fixture.h"

namespace lockstep {
namespace {

double TanhGelu(double x) {
  return x / 2 * (1 + std::tanh(std::sqrt(2 / std::numbers::pi) * (x + 0.044715 * x * x * x)));
}

TEST_P(OpTest, GeGluAndItsGradientMatchTheDefinition) {
  constexpr int64_t kTokens = 5, kWidth = 267;
  constexpr double kStep = 0x1p-14;
  const Matrix gate_up = Random(kTokens, 2 * kWidth, 2), d_y = Random(kTokens, kWidth);
  const op::SwiGlu forward = {Put(gate_up), Output(kTokens, kWidth), /*gelu=*/true};
  const op::SwiGluBackward backward = {forward.gate_up, Put(d_y), Output(kTokens, 2 * kWidth),
                                       /*gelu=*/true};
  Run(forward);
  Run(backward);
  Matrix y = d_y, d_gate_up = gate_up;
  for (int64_t i = 0; i < kTokens * kWidth; ++i) {
    const int64_t token = i / kWidth, col = i % kWidth;
    const double gate = gate_up(token, col), up = gate_up(token, kWidth + col);
    const double slope = (TanhGelu(gate + kStep) - TanhGelu(gate - kStep)) / (2 * kStep);
    y(token, col) = TanhGelu(gate) * up;
    d_gate_up(token, col) = d_y(token, col) * up * slope;
    d_gate_up(token, kWidth + col) = d_y(token, col) * TanhGelu(gate);
  }
  EXPECT_TRUE(Matches(forward.y, y, SumSlack(16, 4)));
  EXPECT_TRUE(Matches(backward.d_gate_up, d_gate_up, SumSlack(16, 4)));
}

TEST_P(OpTest, GeluAndScaleWorkOnEachElement) {
  const Matrix values = Random(3, 269, 2);
  const op::Gelu gelu = {Put(values), Output(3, 269)};
  const op::Scale scale = {Put(values), 5.625F};
  Run(gelu);
  Run(scale);
  Matrix activated = values, scaled = values;
  for (double& value : activated.values) value = TanhGelu(value);
  for (double& value : scaled.values) value *= scale.factor;
  EXPECT_TRUE(Matches(gelu.activated, activated, SumSlack(16)));
  EXPECT_TRUE(Matches(scale.values, scaled, 0));
}

// Multiples of 1/16 stay exact in every precision when 1 is added.
Matrix Sixteenths(Matrix matrix, double plus) {
  for (double& value : matrix.values) value = std::round(16 * value) / 16 + plus;
  return matrix;
}

TEST_P(OpTest, ANormAddsTheOffsetToItsGain) {
  for (const int64_t width : {21, 4100}) {
    constexpr int64_t kTokens = 3;
    OpenStream({.dtype = dtype(), .sequences = 1, .length = kTokens, .widest = width});
    const Tensor x = Put(Random(kTokens, width)), d_y = Put(Random(kTokens, width));
    const Matrix gain = Random(1, width);
    const auto results = [&](float offset) {
      const op::ResidualNorm forward = {.x = x,
                                        .gain = Put(Sixteenths(gain, 1 - offset)),
                                        .y = Output(kTokens, width),
                                        .statistics = Output(kTokens, 2, DType::kF32),
                                        .gain_offset = offset};
      const Tensor d_x = Output(kTokens, width);
      Run(forward);
      Run(op::NormBackward{.x = x,
                           .statistics = forward.statistics,
                           .gain = forward.gain,
                           .d_y = d_y,
                           .d_x = d_x,
                           .gain_offset = offset});
      return std::pair(Get(forward.y).values, Get(d_x).values);
    };
    EXPECT_TRUE(results(1) == results(0)) << width;
  }
}

TEST_P(OpTest, AHeadNormAddsTheOffsetToBothGains) {
  constexpr int64_t kTokens = 5, kWidth = 22;
  const Matrix qkv = Random(kTokens, 4 * kWidth), d_y = Random(kTokens, 4 * kWidth);
  const Matrix query_gain = Random(1, kWidth), key_gain = Random(1, kWidth);
  const auto results = [&](float offset) {
    const op::HeadNorm forward = {.qkv = Put(qkv),
                                  .heads = 2,
                                  .kv_heads = 1,
                                  .query_gain = Put(Sixteenths(query_gain, 1 - offset)),
                                  .key_gain = Put(Sixteenths(key_gain, 1 - offset)),
                                  .y = Output(kTokens, 4 * kWidth),
                                  .statistics = Output(kTokens, 3, DType::kF32),
                                  .gain_offset = offset};
    const Tensor gradient = Put(d_y);
    Run(forward);
    Run(op::HeadNormBackward{.forward = forward, .gradient = gradient});
    return std::pair(Get(forward.y).values, Get(gradient).values);
  };
  EXPECT_TRUE(results(1) == results(0));
}

}  // namespace
}  // namespace lockstep
