// Linear layers, GELU and layer norm against scalar versions in double.
#include <algorithm>
#include <cmath>
#include <numbers>

#include "kernels/testing/op_fixture.h"

namespace lockstep {
namespace {

Matrix Transpose(const Matrix& a) {
  Matrix out(a.cols, a.rows);
  for (int64_t i = 0; i < a.rows; ++i) {
    for (int64_t j = 0; j < a.cols; ++j) out(j, i) = a(i, j);
  }
  return out;
}

// sum + a b
Matrix AddProduct(Matrix sum, const Matrix& a, const Matrix& b) {
  for (int64_t i = 0; i < a.rows; ++i) {
    for (int64_t k = 0; k < a.cols; ++k) {
      for (int64_t j = 0; j < b.cols; ++j) sum(i, j) += a(i, k) * b(k, j);
    }
  }
  return sum;
}

double Gelu(double x) {
  return x / 2 * (1 + std::tanh(std::sqrt(2 / std::numbers::pi) * (x + 0.044715 * x * x * x)));
}

std::vector<double> Normalized(std::vector<double> row, double epsilon) {
  double mean = 0;
  double variance = 0;
  for (const double x : row) mean += x / row.size();
  for (const double x : row) variance += (x - mean) * (x - mean) / row.size();
  for (double& x : row) x = (x - mean) / std::sqrt(variance + epsilon);
  return row;
}

std::vector<double> RowOf(const Matrix& matrix, int64_t row) {
  return {matrix.values.begin() + row * matrix.cols,
          matrix.values.begin() + (row + 1) * matrix.cols};
}

struct LinearShape {
  int64_t tokens, in, out;
};
// Returns ragged and aligned shapes, and some in which one dimension is longer than any tile. The
// large ones are long in all three.
std::vector<LinearShape> LinearShapes(bool large) {
  std::vector<LinearShape> shapes = {{1, 1, 1},    {7, 5, 3},   {16, 32, 48},
                                     {1061, 9, 6}, {5, 531, 7}, {3, 10, 531}};
  if (large) shapes.insert(shapes.end(), {{2048, 256, 384}, {401, 419, 457}});
  return shapes;
}

TEST_P(OpTest, LinearAddsItsBiasAndActivates) {
  for (const auto [tokens, in, out] : LinearShapes(large_shapes())) {
    for (const auto layout : {op::WeightLayout::kInOut, op::WeightLayout::kOutIn}) {
      const Matrix x = Random(tokens, in), w = Random(in, out, 1 / std::sqrt(in)),
                   bias = Random(1, out);
      op::Linear op = {.x = Put(x),
                       .weight = Put(layout == op::WeightLayout::kInOut ? w : Transpose(w)),
                       .layout = layout,
                       .y = Output(tokens, out)};
      Run(op);
      const Matrix product = AddProduct(Matrix(tokens, out), x, w);
      EXPECT_TRUE(Matches(op.y, product, SumSlack(in)));

      // The product, which is below 8, may be rounded before the bias is added.
      op.bias = Put(bias);
      const Matrix biased = AddProduct(product, Matrix(tokens, 1, 1), bias);
      for (const Tensor activated : {Tensor(), Output(tokens, out)}) {
        op.y = Output(tokens, out);
        op.activated = activated;
        Run(op);
        EXPECT_TRUE(Matches(op.y, biased, SumSlack(in) + 4 * UnitRoundoff(dtype())));
      }
      Matrix activated = Get(op.y);
      for (double& value : activated.values) value = Gelu(value);
      EXPECT_TRUE(Matches(op.activated, activated, SumSlack(4)));
    }
  }
}

TEST_P(OpTest, LinearBackwardAddsToParameterGradients) {
  for (const auto [tokens, in, out] : LinearShapes(large_shapes())) {
    for (const auto layout : {op::WeightLayout::kInOut, op::WeightLayout::kOutIn}) {
      const auto stored = [&](const Matrix& m) {
        return layout == op::WeightLayout::kInOut ? m : Transpose(m);
      };
      for (const DType gradient : GradientDtypes()) {
        const Matrix x = Random(tokens, in), w = Random(in, out), d_y = Random(tokens, out);
        const Matrix d_w = Random(in, out), d_bias = Random(1, out);
        const op::LinearBackward op = {Put(x),
                                       Put(stored(w)),
                                       layout,
                                       Put(d_y),
                                       Output(tokens, in),
                                       Put(stored(d_w), gradient),
                                       Put(d_bias, gradient)};
        Run(op);
        EXPECT_TRUE(
            Matches(op.d_x, AddProduct(Matrix(tokens, in), d_y, Transpose(w)), SumSlack(out)));
        EXPECT_TRUE(
            Matches(op.d_weight, stored(AddProduct(d_w, Transpose(x), d_y)), SumSlack(tokens)));
        EXPECT_TRUE(
            Matches(op.d_bias, AddProduct(d_bias, Matrix(1, tokens, 1), d_y), SumSlack(tokens)));
      }
    }
  }
}

TEST_P(OpTest, LinearAccumulatesInFp32AndOverflowsOnlyOnTheStore) {
  Matrix x(1, 3, 60000);
  x(0, 2) = -60000;
  Matrix w(3, 2, 1);
  w(2, 1) = 0;
  const op::Linear op = {.x = Put(x), .weight = Put(w), .y = Output(1, 2)};
  Run(op);
  const double large = RoundTo(dtype(), 60000);
  EXPECT_THAT(Get(op.y).values,
              testing::ElementsAre(large, dtype() == DType::kF16 ? kInf : 2 * large));
}

TEST_P(OpTest, GeluBackwardIsTheSlopeOfGelu) {
  for (const int64_t cols : {1, 37, 1096}) {
    for (const DType sums : GradientDtypes()) {
      constexpr int64_t kTokens = 35;
      Matrix y = Random(kTokens, cols, 3);
      y.values.front() = RoundTo(dtype(), -30000);
      y.values.back() = RoundTo(dtype(), 30000);
      Matrix gradient = Random(kTokens, cols);
      const Matrix d_bias = Random(1, cols);
      const op::GeluBackward op = {Put(y), Put(gradient), Put(d_bias, sums)};
      Run(op);
      for (size_t i = 0; i < y.values.size(); ++i) {
        constexpr double kStep = 0x1p-14;
        gradient.values[i] *= (Gelu(y.values[i] + kStep) - Gelu(y.values[i] - kStep)) / (2 * kStep);
      }
      EXPECT_TRUE(Matches(op.gradient, gradient, SumSlack(16, 4)));
      EXPECT_TRUE(Matches(op.d_bias, AddProduct(d_bias, Matrix(1, kTokens, 1), Get(op.gradient)),
                          SumSlack(kTokens)));
    }
  }
}

TEST_P(OpTest, ResidualNormNormalisesTheRoundedSum) {
  for (const int64_t width : {1, 13, 64, 1099}) {
    constexpr int64_t kTokens = 35;
    const Matrix x = Random(kTokens, width), branch = Random(kTokens, width),
                 bias = Random(1, width);
    const Matrix gain = Random(1, width), shift = Random(1, width);
    const Tensor in_place = Put(branch);
    const op::ResidualNorm op = {Put(x),
                                 in_place,
                                 Put(bias),
                                 in_place,
                                 Put(gain),
                                 Put(shift),
                                 1e-5F,
                                 Output(kTokens, width),
                                 Output(kTokens, 2, DType::kF32)};
    Run(op);
    Matrix sum = AddProduct(x, Matrix(kTokens, 1, 1), bias);
    for (size_t i = 0; i < sum.values.size(); ++i) sum.values[i] += branch.values[i];
    EXPECT_TRUE(Matches(op.sum, sum, SumSlack(1)));

    Matrix y = Get(op.sum);
    for (int64_t t = 0; t < kTokens; ++t) {
      const std::vector<double> row = Normalized(RowOf(y, t), 1e-5);
      for (int64_t c = 0; c < width; ++c) y(t, c) = row[c] * gain(0, c) + shift(0, c);
    }
    EXPECT_TRUE(Matches(op.y, y, SumSlack(16, 4)));

    const op::ResidualNorm add_only = {
        .x = op.x, .branch = Put(branch), .bias = op.bias, .sum = Output(kTokens, width)};
    Run(add_only);
    EXPECT_EQ(Get(add_only.sum).values, Get(op.sum).values);
  }
}

TEST_P(OpTest, NormKeepsItsPrecisionFarFromZero) {
  Matrix x(1, 40, 1024);
  for (int64_t c = 0; c < x.cols; c += 2) x(0, c) = 1040;
  const op::ResidualNorm op = {.x = Put(x),
                               .gain = Put(Matrix(1, 40, 1)),
                               .shift = Put(Matrix(1, 40)),
                               .y = Output(1, 40),
                               .statistics = Output(1, 2, DType::kF32)};
  Run(op);
  x.values = Normalized(x.values, 0);
  EXPECT_TRUE(Matches(op.y, x, SumSlack(1)));
}

TEST_P(OpTest, NormBackwardMatchesFiniteDifferences) {
  for (const auto [tokens, width] : {std::pair{1, 3}, {150, 13}, {9, 64}, {2, 139}}) {
    for (const DType gradient : GradientDtypes()) {
      const Matrix x = Random(tokens, width, 2, 1), gain = Random(1, width),
                   d_y = Random(tokens, width);
      Matrix d_x = Random(tokens, width), d_gain = Random(1, width), d_shift = Random(1, width);
      const op::ResidualNorm forward = {.x = Put(x),
                                        .gain = Put(gain),
                                        .shift = Put(gain),
                                        .epsilon = 0.25F,
                                        .y = Output(tokens, width),
                                        .statistics = Output(tokens, 2, DType::kF32)};
      const Tensor in_place = Put(d_x);
      const op::NormBackward op = {
          forward.x,       forward.statistics, forward.gain,          Put(d_y),
          in_place,        in_place,           Put(d_gain, gradient), Put(d_shift, gradient),
          op::Write::kAdd, /*centered=*/true};
      Run(forward);
      Run(op);
      for (int64_t t = 0; t < tokens; ++t) {
        const auto objective = [&](int64_t moved, double by) {
          std::vector<double> row = RowOf(x, t);
          row[moved] += by;
          row = Normalized(row, 0.25);
          double total = 0;
          for (int64_t c = 0; c < width; ++c) total += row[c] * gain(0, c) * d_y(t, c);
          return total;
        };
        const std::vector<double> normalized = Normalized(RowOf(x, t), 0.25);
        for (int64_t c = 0; c < width; ++c) {
          d_x(t, c) += (objective(c, 1e-5) - objective(c, -1e-5)) / 2e-5;
          d_gain(0, c) += d_y(t, c) * normalized[c];
          d_shift(0, c) += d_y(t, c);
        }
      }
      EXPECT_TRUE(Matches(op.d_x, d_x, SumSlack(16)));
      EXPECT_TRUE(Matches(op.d_gain, d_gain, SumSlack(tokens)));
      EXPECT_TRUE(Matches(op.d_shift, d_shift, SumSlack(tokens)));
    }
  }
}

// These widths reach each of the ways in which a GPU's threads share a row, and the tallest shape
// fills its bands unevenly. Finite differences would take too long here, and the test above ties
// this formula to them.
TEST_P(OpTest, NormBackwardServesRowsOfAnyWidth) {
  OpenStream({.dtype = dtype(), .sequences = 1, .length = 37, .head_width = 1, .widest = 8200});
  for (const auto [tokens, width] : {std::pair{large_shapes() ? 8449 : 150, 16},
                                     {37, 300},
                                     {37, 520},
                                     {21, 1000},
                                     {19, 1099},
                                     {7, 1544},
                                     {3, 2056},
                                     {19, 4096},
                                     {2, 8200}}) {
    const Matrix x = Random(tokens, width), gain = Random(1, width), d_y = Random(tokens, width);
    const op::ResidualNorm forward = {.x = Put(x),
                                      .gain = Put(gain),
                                      .shift = Put(gain),
                                      .y = Output(tokens, width),
                                      .statistics = Output(tokens, 2, DType::kF32)};
    const op::NormBackward op = {forward.x,
                                 forward.statistics,
                                 forward.gain,
                                 Put(d_y),
                                 Tensor(),
                                 Output(tokens, width),
                                 Output(1, width, DType::kF32),
                                 Output(1, width, DType::kF32),
                                 op::Write::kSet,
                                 /*centered=*/true};
    Run(forward);
    Run(op);
    const Matrix statistics = Get(forward.statistics);
    Matrix d_x(tokens, width), d_gain(1, width), d_shift(1, width);
    for (int64_t t = 0; t < tokens; ++t) {
      std::vector<double> n = RowOf(x, t);
      for (double& value : n) value = (value - statistics(t, 0)) * statistics(t, 1);
      double mean_g = 0, mean_gn = 0;
      for (int64_t c = 0; c < width; ++c) {
        mean_g += d_y(t, c) * gain(0, c) / width;
        mean_gn += d_y(t, c) * gain(0, c) * n[c] / width;
        d_gain(0, c) += d_y(t, c) * n[c];
        d_shift(0, c) += d_y(t, c);
      }
      for (int64_t c = 0; c < width; ++c)
        d_x(t, c) = (d_y(t, c) * gain(0, c) - mean_g - n[c] * mean_gn) * statistics(t, 1);
    }
    EXPECT_TRUE(Matches(op.d_x, d_x, SumSlack(16)));
    EXPECT_TRUE(Matches(op.d_gain, d_gain, SumSlack(tokens)));
    EXPECT_TRUE(Matches(op.d_shift, d_shift, SumSlack(tokens)));

    Matrix with_residual = Random(tokens, width);
    op::NormBackward in_place = op;
    in_place.d_x = in_place.d_residual = Put(with_residual);
    Run(in_place);
    for (size_t i = 0; i < d_x.values.size(); ++i) with_residual.values[i] += d_x.values[i];
    EXPECT_TRUE(Matches(in_place.d_x, with_residual, SumSlack(16)));
  }
}

// The gradients that are set start as NaN, so it shows if one is read.
TEST_P(OpTest, OneOpThatSetsGradientsEqualsTwoThatAddToZeros) {
  constexpr int64_t kTokens = 35, kIn = 24, kOut = 16;
  const Tensor x = Put(Random(kTokens, kIn)), weight = Put(Random(kIn, kOut)),
               d_y = Put(Random(kTokens, kOut)), y = Put(Random(kTokens, kIn));
  for (const DType gradient : GradientDtypes()) {
    const auto layer = [&](op::Write write, double old) {
      const auto sums = [&](int64_t rows, int64_t cols) {
        return Put(Matrix(rows, cols, old), gradient);
      };
      const Tensor d_x = Output(kTokens, kIn);
      return op::LinearGeluBackward{
          {x, weight, op::WeightLayout::kInOut, d_y, d_x, sums(kIn, kOut), sums(1, kOut), write},
          {y, d_x, sums(1, kIn), write}};
    };
    const op::LinearGeluBackward set = layer(op::Write::kSet, kNan),
                                 added = layer(op::Write::kAdd, 0);
    Run(set);
    Run(added.linear);
    Run(added.gelu);
    EXPECT_EQ(Get(set.linear.d_x).values, Get(added.linear.d_x).values);
    EXPECT_EQ(Get(set.linear.d_weight).values, Get(added.linear.d_weight).values);
    EXPECT_EQ(Get(set.linear.d_bias).values, Get(added.linear.d_bias).values);
    EXPECT_EQ(Get(set.gelu.d_bias).values, Get(added.gelu.d_bias).values);
  }
}

}  // namespace
}  // namespace lockstep
