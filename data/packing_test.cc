#include "data/packing.h"

#include <numeric>
#include <random>

#include "gmock/gmock.h"
#include "gtest/gtest.h"

namespace lockstep {
namespace {

std::vector<int32_t> RandomSizes(int rows, int32_t largest, int seed) {
  std::mt19937 random(seed);
  std::vector<int32_t> sizes(rows);
  for (int32_t& size : sizes) size = 1 + static_cast<int32_t>(random() % largest);
  return sizes;
}

void ExpectEachRowOnceAndNoOverflow(const Packed& packed, std::span<const int32_t> sizes,
                                    Capacity capacity) {
  std::vector<int> times(sizes.size());
  for (int64_t sample = 0; sample < packed.samples(); ++sample) {
    int32_t filled = 0;
    for (const int32_t row : packed.RowsOf(sample)) {
      filled += sizes[row];
      ++times[row];
    }
    EXPECT_GT(filled, 0);
    EXPECT_LE(filled, capacity.positions);
    EXPECT_LE(std::ssize(packed.RowsOf(sample)), capacity.rows);
  }
  EXPECT_THAT(times, testing::Each(1));
}

TEST(Packing, EveryRowIsInOneSampleThatHoldsIt) {
  for (int seed = 0; seed < 60; ++seed) {
    const Capacity capacity = {.positions = 1 + seed * 3, .rows = 1 + seed % 7};
    const std::vector<int32_t> sizes =
        RandomSizes(seed * 5, 1 + capacity.positions / (2 + seed % 5), seed);
    ExpectEachRowOnceAndNoOverflow(PackInOrder(sizes, capacity), sizes, capacity);
    const Packed tight = PackTightly(sizes, capacity, RandomKey(seed));
    const Packed remixed = Remix(tight, sizes, capacity, RandomKey(seed));
    ExpectEachRowOnceAndNoOverflow(tight, sizes, capacity);
    ExpectEachRowOnceAndNoOverflow(remixed, sizes, capacity);
    EXPECT_EQ(remixed.samples(), tight.samples());
  }
}

TEST(Packing, TheKeyChangesThePartnersAndNotTheNumberOfSamples) {
  const std::vector<int32_t> sizes = RandomSizes(2000, 50, 1);
  const Packed first = PackTightly(sizes, {128, 6}, RandomKey(0));
  for (int key = 1; key < 8; ++key) {
    const Packed other = PackTightly(sizes, {128, first.most_rows()}, RandomKey(key));
    EXPECT_EQ(other.samples(), first.samples());
    EXPECT_FALSE(std::ranges::equal(other.RowsOf(0), first.RowsOf(0)));
  }
}

TEST(Packing, SamplesAreNearlyFull) {
  for (const int32_t largest : {64, 256, 512}) {
    const std::vector<int32_t> sizes = RandomSizes(4000, largest, largest);
    const double fewest = std::accumulate(sizes.begin(), sizes.end(), 0.0) / 512;
    EXPECT_GT(fewest / PackTightly(sizes, {512, 512}, RandomKey(0)).samples(), 0.98) << largest;
    EXPECT_GT(fewest / PackInOrder(sizes, {512, 512}).samples(), 0.9) << largest;
  }
}

TEST(Packing, InOrderALaterRowFillsAnEarlierGap) {
  const std::vector<int32_t> sizes = {6, 7, 4, 2, 1};
  const Packed packed = PackInOrder(sizes, {10, 10});
  ASSERT_EQ(packed.samples(), 2);
  EXPECT_THAT(packed.RowsOf(0), testing::ElementsAre(0, 2));
  EXPECT_THAT(packed.RowsOf(1), testing::ElementsAre(1, 3, 4));
}

}  // namespace
}  // namespace lockstep
