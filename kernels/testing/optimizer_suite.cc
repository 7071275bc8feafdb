// Scan, update, measure and the conversions.
#include <bit>
#include <cmath>

#include "kernels/testing/op_fixture.h"

namespace lockstep {
namespace {

// The segments are tiny, ragged, misaligned and long, with gaps between them.
constexpr op::Segment kSegments[] = {
    {0, 1, true}, {3, 37, false}, {128, 70'003, true}, {70'144, 64, false}};
constexpr int64_t kSize = 70'211;

TEST_P(OpTest, ScanSumsTheSquaresOfEachSegment) {
  const Matrix gradients = Random(1, kSize, 100);
  const op::Scan op = {Put(gradients), kSegments, Output(1, 4, DType::kF64)};
  Run(op);
  const Matrix sums = Get(op.sums);
  for (int s = 0; s < 4; ++s) {
    long double want = 0;
    for (int64_t i = 0; i < kSegments[s].size; ++i)
      want += std::pow(gradients(0, kSegments[s].offset + i), 2);
    EXPECT_NEAR(sums(0, s), want, want * 1e-12);
  }
}

TEST_P(OpTest, ScanFindsOneBadValueAnywhereInASegment) {
  for (const double bad : {kInf, -kInf, kNan}) {
    for (const int64_t index : {128, 33'000, 70'130}) {
      Matrix gradients(1, kSize, 1);
      gradients(0, index) = bad;
      gradients(0, 2) = bad;  // In a gap.
      const op::Scan op = {Put(gradients), kSegments, Output(1, 4, DType::kF64)};
      Run(op);
      const auto not_finite = testing::Truly([](double sum) { return !std::isfinite(sum); });
      EXPECT_THAT(Get(op.sums).values, testing::ElementsAre(1, 37, not_finite, 64));
    }
  }
}

TEST_P(OpTest, FiniteGradientsHaveAFiniteNorm) {
  constexpr op::Segment kAll[] = {{0, 100}};
  const op::Scan op = {Put(Matrix(1, 100, 1e20), DType::kF32), kAll, Output(1, 1, DType::kF64)};
  Run(op);
  EXPECT_NEAR(std::sqrt(Get(op.sums)(0, 0)), 1e21, 1e14);
}

TEST_P(OpTest, UpdateIsAdamWOnUnscaledClippedGradients) {
  for (const DType gradient_dtype : GradientDtypes()) {
    const Matrix gradients = Random(1, kSize, 1024);
    Matrix master = Random(1, kSize), m = Random(1, kSize, 0.1), v = Random(1, kSize, 0.01, 0.1);
    const bool cast = dtype() != DType::kF32;
    const op::Update op = {.gradients = Put(gradients, gradient_dtype),
                           .segments = kSegments,
                           .master = Put(master, DType::kF32),
                           .m = Put(m, DType::kF32),
                           .v = Put(v, DType::kF32),
                           .weights = cast ? Put(master) : Tensor(),
                           .inverse_scale = 1.0 / 1024,
                           .clip = 0.3,
                           .lr = 0.1,
                           .beta1 = 0.9,
                           .beta2 = 0.95,
                           .epsilon = 0.01,
                           .weight_decay = 0.2,
                           .count = 3,
                           .moved = Output(1, 4, DType::kF64)};
    const Matrix before = Get(op.master);
    Run(op);
    const Matrix after = Get(op.master), moved = Get(op.moved);
    for (int s = 0; s < 4; ++s) {
      double want = 0;
      for (int64_t i = kSegments[s].offset; i < kSegments[s].offset + kSegments[s].size; ++i)
        want += std::pow(after(0, i) - before(0, i), 2);
      EXPECT_NEAR(moved(0, s), want, want * 1e-5);
    }
    for (const op::Segment& segment : kSegments) {
      for (int64_t i = segment.offset; i < segment.offset + segment.size; ++i) {
        const double g = gradients(0, i) / 1024 * 0.3;
        m(0, i) = 0.9 * m(0, i) + 0.1 * g;
        v(0, i) = 0.95 * v(0, i) + 0.05 * g * g;
        if (segment.decay) master(0, i) -= 0.1 * 0.2 * master(0, i);
        master(0, i) -= 0.1 * (m(0, i) / (1 - std::pow(0.9, 3))) /
                        (std::sqrt(v(0, i) / (1 - std::pow(0.95, 3))) + 0.01);
      }
    }
    EXPECT_TRUE(Matches(op.m, m, SumSlack(0, 0.1)));
    EXPECT_TRUE(Matches(op.v, v, SumSlack(0, 0.1)));
    EXPECT_TRUE(Matches(op.master, master, SumSlack(0)));
    if (!cast) continue;
    Matrix rounded = Get(op.master);
    for (double& value : rounded.values) value = RoundTo(dtype(), value);
    EXPECT_TRUE(Get(op.weights).values == rounded.values);
  }
}

// 50 segments are three whole chunks and a part of a fourth. Some are empty, and one is long.
TEST_P(OpTest, ManySegmentsInOneOpEqualOneOpForEach) {
  constexpr int64_t kCount = 50;
  std::vector<op::Segment> segments;
  int64_t size = 0;
  for (int64_t s = 0; s < kCount; ++s) {
    segments.push_back({size, s == 20 ? 33'000 : s * 7 % 23, s % 3 == 0});
    size += segments.back().size + s % 2;
  }
  const Tensor gradients = Put(Random(1, size));
  const Matrix master = Random(1, size);
  const auto run = [&](int64_t per_op) {
    const Tensor sums = Output(1, kCount, DType::kF64);
    op::Update update = {.gradients = gradients,
                         .master = Put(master, DType::kF32),
                         .m = Put(Matrix(1, size), DType::kF32),
                         .v = Put(Matrix(1, size), DType::kF32),
                         .lr = 0.1,
                         .beta1 = 0.9,
                         .beta2 = 0.95,
                         .epsilon = 0.01,
                         .weight_decay = 0.2,
                         .count = 1};
    if (dtype() != DType::kF32) update.weights = Put(master);
    for (int64_t first = 0; first < kCount; first += per_op) {
      update.segments = std::span(segments).subspan(first, per_op);
      Run(op::Scan{gradients, update.segments, sums.Elements(first, per_op)});
      Run(update);
    }
    return std::pair(Get(sums).values, Get(update.master).values);
  };
  const auto together = run(kCount), apart = run(1);
  EXPECT_EQ(together.first, apart.first);
  EXPECT_TRUE(together.second == apart.second);
}

TEST_P(OpTest, MeasureFindsTheLargestCountsTheTinyAndChecksumsEveryBit) {
  const double smallest_normal = dtype() == DType::kF16 ? 0x1p-14 : 0x1p-126;
  const Tensor totals = Put(Matrix(1, 2 * op::Measure::kTotals), DType::kF32);
  const Tensor wide(totals.data(), DType::kF64, 1, op::Measure::kTotals);
  float largest = 0;
  double tiny = 0, count = 0;
  uint32_t checksum = 0;
  for (const int64_t size : {kSize, int64_t{5}}) {
    Matrix values = Random(1, size, 1e-3);
    values(0, 1) = -smallest_normal;
    values(0, 2) = smallest_normal / 2;
    values(0, 3) = 0;
    values(0, size - 1) = size == kSize ? -7 : 1;
    const Tensor stored = Put(values);
    Run(op::Measure{stored, wide});
    checksum *= 31;
    uint32_t factor = 1;
    for (const Matrix rounded = Get(stored); const double value : rounded.values) {
      largest = std::max(largest, static_cast<float>(std::abs(value)));
      tiny += std::abs(value) < smallest_normal ? 1 : 0;
      checksum += std::bit_cast<uint32_t>(static_cast<float>(value)) * factor;
      factor += 2;
      ++count;
    }
  }
  EXPECT_THAT(Get(wide).values,
              testing::ElementsAre(std::bit_cast<uint32_t>(largest), tiny, count, checksum));

  const auto largest_after = [&](double bad) {
    Run(op::Measure{Put(Matrix(1, 3, bad)), wide});
    return std::bit_cast<float>(static_cast<uint32_t>(Get(wide)(0, op::Measure::kLargestBits)));
  };
  EXPECT_EQ(largest_after(-kInf), kInf);
  EXPECT_TRUE(std::isnan(largest_after(kNan)));
}

TEST_P(OpTest, CastRoundsToNearestEvenWithOverflowAndUnderflow) {
  Matrix from(1, 0);
  from.values = {0,    65504,   65519,     65520,          1e5,  3.4e38,
                 kInf, 0x1p-25, 0x1.8p-24, 0x1.000002p-25, 1e-40};
  // These values lie around every tie between two neighbours, of either parity, at many exponents.
  for (int exponent = -27; exponent < 17; ++exponent) {
    for (const double tie : {1, 3}) {
      for (const double nudge : {-0x1p-23, 0.0, 0x1p-23}) {
        from.values.push_back(std::ldexp(1 + tie * UnitRoundoff(dtype()) + nudge, exponent));
      }
    }
  }
  for (size_t i = 0, count = from.values.size(); i < count; ++i)
    from.values.push_back(-from.values[i]);
  from.values.push_back(kNan);
  from.cols = std::ssize(from.values);

  const op::Cast narrow = {Put(from, DType::kF32), Put(Matrix(1, from.cols))};
  const op::Cast widen = {narrow.to, Put(Matrix(1, from.cols), DType::kF32)};
  Run(narrow);
  Run(widen);
  for (double& value : from.values) value = RoundTo(dtype(), RoundTo(DType::kF32, value));
  EXPECT_THAT(Get(narrow.to).values,
              testing::Pointwise(testing::NanSensitiveDoubleEq(), from.values));
  EXPECT_THAT(Get(widen.to).values,
              testing::Pointwise(testing::NanSensitiveDoubleEq(), from.values));
}

TEST_P(OpTest, AddRoundsOnce) {
  const Matrix term = Random(1, 40'003);
  Matrix sum = Random(1, term.cols);
  const op::Add op = {Put(term), Put(sum)};
  Run(op);
  for (int64_t i = 0; i < sum.cols; ++i) sum(0, i) += term(0, i);
  EXPECT_TRUE(Matches(op.sum, sum, SumSlack(1)));
}

TEST_P(OpTest, FillTouchesOnlyItsView) {
  const Tensor whole = Put(Matrix(1, 5, 1));
  Run(op::Fill{whole.Elements(1, 3), -2.5});
  EXPECT_THAT(Get(whole).values, testing::ElementsAre(1, -2.5, -2.5, -2.5, 1));
}

}  // namespace
}  // namespace lockstep
