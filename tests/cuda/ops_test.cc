// Runs the op suite on the .cu sources as they are, in the harness, in three orders of threads.
#include "kernels/cuda/device.h"
#include "kernels/testing/op_fixture.h"
#include "tests/cuda/fast_path_suite.h"
#include "tests/cuda/fibers.h"

namespace lockstep {
namespace {

Backend InOrder(const std::string& name, doubles::ThreadOrder order) {
  return {name, [order] {
            doubles::thread_order = order;
            return cuda::OpenGpu(0, DType::kBF16).value();
          }};
}

using enum doubles::ThreadOrder;
INSTANTIATE_TEST_SUITE_P(Harness, OpTest,
                         testing::Combine(testing::Values(InOrder("forward", kForward),
                                                          InOrder("reverse", kReverse),
                                                          InOrder("shuffled", kShuffled)),
                                          OpTest::Precisions()),
                         OpTest::Name);

INSTANTIATE_TEST_SUITE_P(Harness, FastPathTest,
                         testing::Combine(testing::Values(InOrder("shuffled", kShuffled)),
                                          FastPathTest::Precisions()),
                         OpTest::Name);

// 1 + u lies halfway between two values, and rounds to 1. So 1 + u + u shows how often it is
// rounded.
TEST_P(FastPathTest, OnlyTheFirstArithmeticRoundsAWeightGradientTwice) {
  const double u = UnitRoundoff(dtype());
  Matrix d_y(2, 8, 1);
  d_y(1, 0) = u;
  const auto accumulate = [&] {
    const op::LinearBackward op = {.x = Put(Matrix(2, 8, 1)),
                                   .weight = Put(Matrix(8, 8)),
                                   .d_y = Put(d_y),
                                   .d_weight = Put(Matrix(8, 8, u))};
    Run(op);
    return Get(op.d_weight)(0, 0);
  };
  EXPECT_EQ(accumulate(), 1 + 2 * u);
  gpu().UseFirstArithmetic();
  EXPECT_EQ(accumulate(), 1);
}

}  // namespace
}  // namespace lockstep
