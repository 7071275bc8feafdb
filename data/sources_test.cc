#include <set>

#include "data/blend.h"
#include "data/held_out.h"
#include "data/row_source.h"
#include "gmock/gmock.h"
#include "gtest/gtest.h"

namespace lockstep {
namespace {

TEST(HeldOut, EachItemIsKeptOrHeldAndNotBoth) {
  for (int64_t items = 2; items < 120; items += 3) {
    for (const double share : {0.0, 0.01, 0.3, 0.99}) {
      const HeldOut split(items, share, items);
      std::vector<int> times(items);
      for (int64_t i = 0; i < split.held(); ++i) ++times[split.Held(i)];
      for (int64_t i = 0; i < split.kept(); ++i) ++times[split.Kept(i)];
      EXPECT_THAT(times, testing::Each(1));
      EXPECT_EQ(split.held() > 0, share > 0);
      EXPECT_GT(split.kept(), 0);
    }
  }
  EXPECT_EQ(HeldOut(100, 0.07, 0).held(), 7);
  EXPECT_NE(HeldOut(10000, 0.001, 0).Held(3), HeldOut(10000, 0.001, 1).Held(3));
}

TEST(RowSource, EachEpochHasEveryRowOnceWithOtherPartners) {
  std::vector<Range> rows;
  rows.reserve(90);
  for (int64_t row = 0; row < 90; ++row)
    rows.push_back({1000 * row, 2 + row});  // No two of a size.
  RowSource source({.length = 256, .shuffle = true, .batch = 4}, rows);
  EXPECT_EQ(source.samples() % 4, 0);
  std::set<std::set<std::set<int64_t>>> packings;
  for (const int64_t epoch : {0, 1, 2, 1 << 30}) {
    std::set<std::set<int64_t>> samples;
    std::vector<int> times(rows.size());
    for (int64_t i = 0; i < source.samples(); ++i) {
      const Sample sample = source.At(epoch * source.samples() + i);
      if (sample.padding) continue;
      EXPECT_LE(std::ssize(sample.pieces), source.rows_per_sample());
      std::set<int64_t> partners;
      for (const Range piece : sample.pieces) ++times[*partners.insert(piece.first / 1000).first];
      samples.insert(partners);
    }
    EXPECT_THAT(times, testing::Each(1));
    packings.insert(samples);
  }
  EXPECT_EQ(packings.size(), 4U);
}

void AddEra(int64_t first_batch, std::vector<double> weights, BlendHistory& history) {
  v1::BlendWeights& era = *history.Add();
  era.set_first_batch(first_batch);
  era.mutable_weights()->Assign(weights.begin(), weights.end());
}

TEST(Blend, SourcesKeepTheirSharesAndTheirPlacesWhenTheWeightsChange) {
  constexpr int64_t kChange = 70'000;  // Past one period.
  BlendHistory history;
  AddEra(1, {7, 3, 0}, history);
  AddEra(kChange / 10 + 1, {0, 1, 1}, history);
  Blend blend(history, /*batch_size=*/10);
  std::vector<int64_t> drawn(3);
  for (int64_t sample = 0; sample < kChange + 1000; ++sample) {
    const Draw draw = blend.At(sample);
    ASSERT_EQ(draw.drawn, drawn[draw.source]++) << sample;
    ASSERT_NEAR(drawn[0], 0.7 * std::min(sample + 1, kChange), 1.5) << sample;
  }
  EXPECT_EQ(drawn[2], 500);
  EXPECT_EQ(blend.At(0).source, 0);
}

}  // namespace
}  // namespace lockstep
