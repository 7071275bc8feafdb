// The double of the runtime must show a missing event, or the tests that rest on it prove less.
#include "tests/cuda/runtime_double.h"

#include <set>
#include <string>
#include <vector>

#include "gtest/gtest.h"

namespace lockstep::doubles {
namespace {

constexpr int kSteps = 14;  // As in a reference case.

// The parameter is the number of waits in a step.
class RuntimeDoubleTest : public testing::TestWithParam<int> {
 protected:
  void SetUp() override {
    for (cudaStream_t* stream : {&compute_, &side_})
      ASSERT_EQ(cudaStreamCreateWithPriority(stream, cudaStreamNonBlocking, 0), cudaSuccess);
  }
  void TearDown() override {
    for (cudaStream_t stream : {compute_, side_}) cudaStreamDestroy(stream);
  }

  // Runs a task on each stream, with no event between them, in one wait. Returns their order.
  std::string Race() {
    std::string order;
    const auto note = [&order](char stream) {
      return [&order, stream] {
        order += stream;
        return true;
      };
    };
    Enqueue(compute_, "task", note('c'));
    Enqueue(side_, "task", note('s'));
    Enqueue(compute_, "follow", [&order] { return order.size() == 2; });
    while (cudaStreamQuery(compute_) == cudaErrorNotReady) {
    }
    return order;
  }

 private:
  cudaStream_t compute_ = nullptr, side_ = nullptr;
};

TEST_P(RuntimeDoubleTest, EachWaitOfAStepMeetsBothOrders) {
  std::vector<std::set<std::string>> orders(GetParam());
  for (int step = 0; step < kSteps; ++step) {
    for (std::set<std::string>& seen : orders) seen.insert(Race());
  }
  for (const std::set<std::string>& seen : orders)
    EXPECT_EQ(seen, (std::set<std::string>{"cs", "sc"}));
}

INSTANTIATE_TEST_SUITE_P(Waits, RuntimeDoubleTest, testing::Range(1, 7));

}  // namespace
}  // namespace lockstep::doubles
