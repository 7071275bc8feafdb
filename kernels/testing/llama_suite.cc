// SwiGLU, rotary positions and the RMS norm, against scalar versions in double.
#include <cmath>
#include <complex>

#include "kernels/testing/op_fixture.h"

namespace lockstep {
namespace {

double Silu(double x) { return x / (1 + std::exp(-x)); }

TEST_P(OpTest, SwiGluAndItsGradientMatchTheDefinition) {
  for (const int64_t width : {1, 37, 264}) {
    constexpr int64_t kTokens = 11;
    constexpr double kStep = 0x1p-14;
    Matrix gate_up = Random(kTokens, 2 * width, 2);
    gate_up(0, 0) = RoundTo(dtype(), -30000);
    const Matrix d_y = Random(kTokens, width);
    const op::SwiGlu forward = {Put(gate_up), Output(kTokens, width)};
    const op::SwiGluBackward backward = {forward.gate_up, Put(d_y), Output(kTokens, 2 * width)};
    Run(forward);
    Run(backward);
    Matrix y(kTokens, width), d_gate_up(kTokens, 2 * width);
    for (int64_t t = 0; t < kTokens; ++t) {
      for (int64_t c = 0; c < width; ++c) {
        const double gate = gate_up(t, c), up = gate_up(t, width + c);
        y(t, c) = Silu(gate) * up;
        d_gate_up(t, c) = d_y(t, c) * up * (Silu(gate + kStep) - Silu(gate - kStep)) / (2 * kStep);
        d_gate_up(t, width + c) = d_y(t, c) * Silu(gate);
      }
    }
    EXPECT_TRUE(Matches(forward.y, y, SumSlack(16, 4)));
    EXPECT_TRUE(Matches(backward.d_gate_up, d_gate_up, SumSlack(16, 4)));
  }
}

TEST_P(OpTest, RotateTurnsPairsEitherWayAndLeavesTheOtherHeads) {
  for (const auto [half, backward] : {std::pair{1, false}, {11, true}, {96, false}}) {
    constexpr int64_t kLength = 5, kHeads = 3;
    Matrix values = Random(2 * kLength, (kHeads + 1) * 2 * half), angles(kLength, 2 * half);
    const auto angle = [](int64_t token, int64_t pair) { return token % kLength / (1.0 + pair); };
    for (int64_t i = 0; i < kLength * half; ++i) {
      angles(i / half, i % half) = std::cos(angle(i / half, i % half));
      angles(i / half, half + i % half) = std::sin(angle(i / half, i % half));
    }
    const op::Rotate op = {Put(values), kHeads, Put(angles, DType::kF32), backward};
    Run(op);
    for (int64_t t = 0; t < values.rows; ++t) {
      for (int64_t i = 0; i < kHeads * half; ++i) {
        double &first = values(t, i / half * 2 * half + i % half), &second = (&first)[half];
        const auto turned =
            std::complex(first, second) * std::polar(1.0, (backward ? -1 : 1) * angle(t, i % half));
        first = turned.real();
        second = turned.imag();
      }
    }
    EXPECT_TRUE(Matches(op.values, values, SumSlack(2)));
  }
}

TEST_P(OpTest, WithoutAShiftTheNormIsRms) {
  constexpr int64_t kTokens = 40, kWidth = 21;
  Matrix x = Random(kTokens, kWidth, 1, 2), y(kTokens, kWidth), d_x(kTokens, kWidth),
         d_gain(1, kWidth);
  const Matrix gain = Random(1, kWidth), d_y = Random(kTokens, kWidth);
  const op::ResidualNorm forward = {.x = Put(x),
                                    .gain = Put(gain),
                                    .epsilon = 0.25F,
                                    .y = Output(kTokens, kWidth),
                                    .statistics = Output(kTokens, 2, DType::kF32)};
  const op::NormBackward backward = {.x = forward.x,
                                     .statistics = forward.statistics,
                                     .gain = forward.gain,
                                     .d_y = Put(d_y),
                                     .d_x = Output(kTokens, kWidth),
                                     .d_gain = Put(d_gain, DType::kF32)};
  Run(forward);
  Run(backward);
  for (int64_t t = 0; t < kTokens; ++t) {
    // The root mean square and the objective, with one element moved.
    const auto evaluate = [&](int64_t moved, double by) {
      double squares = 0, dot = 0;
      for (int64_t c = 0; c < kWidth; ++c) {
        const double value = x(t, c) + (c == moved ? by : 0);
        squares += value * value;
        dot += value * gain(0, c) * d_y(t, c);
      }
      const double root = std::sqrt(squares / kWidth + 0.25);
      return std::pair(root, dot / root);
    };
    for (int64_t c = 0; c < kWidth; ++c) {
      y(t, c) = x(t, c) / evaluate(c, 0).first * gain(0, c);
      d_gain(0, c) += x(t, c) / evaluate(c, 0).first * d_y(t, c);
      d_x(t, c) = (evaluate(c, 1e-5).second - evaluate(c, -1e-5).second) / 2e-5;
    }
  }
  EXPECT_TRUE(Matches(forward.y, y, SumSlack(16)));
  EXPECT_TRUE(Matches(backward.d_x, d_x, SumSlack(16)));
  EXPECT_TRUE(Matches(backward.d_gain, d_gain, SumSlack(kTokens)));
}

TEST_P(OpTest, EachDocumentIsRotatedAsIfItBeganASequence) {
  const Matrix values = Random(12, 8);
  const Tensor angles = Put(Random(6, 4), DType::kF32);
  const std::vector<int32_t> offsets = {0, 1, 1, 6, 8, 12};
  const Tensor packed = Put(values), apart = Put(values);
  Run(op::Rotate{
      .values = packed, .heads = 2, .angles = angles, .documents = {PutIntegers(offsets)}});
  for (size_t i = 0; i + 1 < offsets.size(); ++i) {
    if (const int64_t length = offsets[i + 1] - offsets[i]; length > 0)
      Run(op::Rotate{apart.Rows(offsets[i], length), 2, angles.Rows(0, length)});
  }
  EXPECT_EQ(Get(packed).values, Get(apart).values);
}

}  // namespace
}  // namespace lockstep
