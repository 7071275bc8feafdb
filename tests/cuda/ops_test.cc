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

}  // namespace
}  // namespace lockstep
