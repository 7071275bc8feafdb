#include "data/sample_order.h"

#include <algorithm>
#include <vector>

#include "base/testing.h"

namespace lockstep {
namespace {

std::vector<int64_t> Epoch(const SampleOrder& order, int64_t samples, int64_t epoch) {
  std::vector<int64_t> drawn(samples);
  for (int64_t i = 0; i < samples; ++i) drawn[i] = order.At(epoch * samples + i);
  return drawn;
}

TEST(SampleOrder, EachEpochTakesEverySampleOnce) {
  for (const int64_t samples : {1, 2, 3, 16, 17, 1000}) {
    const std::vector<int64_t> in_order = Epoch({samples, false, 0}, samples, 3);
    EXPECT_EQ(in_order.back(), samples - 1);
    std::vector<int64_t> shuffled = Epoch({samples, true, 0}, samples, 3);
    std::ranges::sort(shuffled);
    EXPECT_EQ(shuffled, in_order);
  }
}

TEST(SampleOrder, SeedsAndEpochsGiveUnrelatedOrders) {
  const std::vector<int64_t> first = Epoch({1000, true, 0}, 1000, 0);
  for (const auto& other : {Epoch({1000, true, 1}, 1000, 0), Epoch({1000, true, 0}, 1000, 1),
                            Epoch({1000, false, 0}, 1000, 0)}) {
    int same = 0;
    for (int i = 0; i < 1000; ++i) same += first[i] == other[i] ? 1 : 0;
    EXPECT_LT(same, 8);  // One is expected.
  }
}

}  // namespace
}  // namespace lockstep
