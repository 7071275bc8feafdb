// The embedding and the loss, over vocabularies that are split between ranks.
#include <algorithm>
#include <cmath>
#include <numeric>

#include "kernels/testing/op_fixture.h"

namespace lockstep {
namespace {

TEST_P(OpTest, EmbeddingServesOnlyItsOwnRange) {
  constexpr op::VocabularyRange kRange = {.first = 4, .count = 5};
  constexpr int64_t kLength = 7, kTokens = 3 * kLength;
  std::vector<int32_t> ids(kTokens), order(kTokens);
  for (int t = 0; t < kTokens; ++t) ids[t] = t * t % 11;
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, {}, [&](int32_t t) { return ids[t]; });

  for (const int64_t width : {1, 24, 301}) {
    const Matrix table = Random(8, width), positions = Random(9, width),
                 d_y = Random(kTokens, width);
    const op::Embedding forward = {PutIntegers(ids), kLength,        kRange,
                                   Put(table),       Put(positions), Output(kTokens, width)};
    Run(forward);
    Matrix y(kTokens, width), d_table = table, d_positions = positions;
    for (int64_t t = 0; t < kTokens; ++t) {
      for (int64_t c = 0; c < width; ++c) {
        d_positions(t % kLength, c) += d_y(t, c);
        if (ids[t] < 4 || ids[t] > 8) continue;
        y(t, c) = table(ids[t] - 4, c) + positions(t % kLength, c);
        d_table(ids[t] - 4, c) += d_y(t, c);
      }
    }
    EXPECT_TRUE(Matches(forward.y, y, SumSlack(0)));

    for (const DType gradient : GradientDtypes()) {
      const op::EmbeddingBackward op = {
          forward.ids,          PutIntegers(order),      kLength, kRange, Put(d_y),
          Put(table, gradient), Put(positions, gradient)};
      Run(op);
      EXPECT_TRUE(Matches(op.d_table, d_table, SumSlack(kTokens)));
      EXPECT_TRUE(Matches(op.d_positions, d_positions, SumSlack(kTokens)));
    }
  }
}

TEST_P(OpTest, EmbeddedPositionsRestartWithEachDocumentAndGradientsCanBeSet) {
  constexpr int64_t kLength = 5, kTokens = 10, kWidth = 13;
  const std::vector<int32_t> position_of = {0, 1, 0, 1, 2, 0, 0, 1, 2, 3};
  const op::Documents documents = {PutIntegers({0, 2, 2, 5, 6, 10, 10})};
  const Matrix table = Random(2, kWidth), positions = Random(kLength, kWidth),
               d_y = Random(kTokens, kWidth);
  const op::Embedding forward = {PutIntegers(std::vector<int32_t>(kTokens, 1)),
                                 kLength,
                                 {0, 2},
                                 Put(table),
                                 Put(positions),
                                 Output(kTokens, kWidth),
                                 documents};
  const op::EmbeddingBackward backward = {forward.ids,
                                          PutIntegers({0, 1, 2, 3, 4, 5, 6, 7, 8, 9}),
                                          kLength,
                                          forward.range,
                                          Put(d_y),
                                          Output(2, kWidth),
                                          Output(kLength, kWidth),
                                          documents,
                                          op::Write::kSet,
                                          op::Write::kSet};
  Run(forward);
  Run(backward);
  Matrix y(kTokens, kWidth), d_table(2, kWidth), d_positions(kLength, kWidth);
  for (int64_t t = 0; t < kTokens; ++t) {
    for (int64_t c = 0; c < kWidth; ++c) {
      y(t, c) = table(1, c) + positions(position_of[t], c);
      d_table(1, c) += d_y(t, c);
      d_positions(position_of[t], c) += d_y(t, c);
    }
  }
  EXPECT_TRUE(Matches(forward.y, y, SumSlack(0)));
  EXPECT_TRUE(Matches(backward.d_table, d_table, SumSlack(kTokens)));
  EXPECT_TRUE(Matches(backward.d_positions, d_positions, SumSlack(kTokens)));
}

TEST_P(OpTest, CrossEntropyOverAnySplitEqualsTheWhole) {
  struct Split {
    std::vector<int32_t> counts;
    int64_t padded;
  };
  constexpr float kScale = 64;
  for (const auto& [counts, padded] :
       {Split{{1}, 1}, {{37}, 37}, {{1, 1, 0}, 8}, {{1030, 1029}, 1088}}) {
    const int32_t vocabulary = std::accumulate(counts.begin(), counts.end(), 0);
    const std::vector<int32_t> targets = {0, vocabulary - 1, -1, vocabulary / 2, vocabulary / 3};
    const int64_t tokens = std::ssize(targets);
    const Matrix logits = Random(tokens, vocabulary, 3, 100);  // exp(100) overflows fp32.

    Matrix losses(1, tokens), gradient(tokens, vocabulary);
    for (int64_t t = 0; t < tokens; ++t) {
      if (targets[t] < 0) continue;
      double total = 0;
      for (int64_t c = 0; c < vocabulary; ++c) total += std::exp(logits(t, c));
      losses(0, t) = std::log(total) - logits(t, targets[t]);
      for (int64_t c = 0; c < vocabulary; ++c) {
        gradient(t, c) = (std::exp(logits(t, c)) / total - (c == targets[t] ? 1 : 0)) * kScale;
      }
    }
    const auto part_of = [&](const Matrix& whole, op::VocabularyRange range, double padding) {
      Matrix part(tokens, padded, padding);
      for (int64_t t = 0; t < tokens; ++t) {
        for (int64_t c = 0; c < range.count; ++c) part(t, c) = whole(t, range.first + c);
      }
      return part;
    };

    const Tensor statistics = Output(std::ssize(counts) * tokens, 3, DType::kF32);
    std::vector<op::CrossEntropy> ranks;
    op::VocabularyRange range;
    for (const int32_t count : counts) {
      range = {range.first + range.count, count};
      const op::LogitStatistics op = {Put(part_of(logits, range, 1000)), PutIntegers(targets),
                                      range, statistics.Rows(std::ssize(ranks) * tokens, tokens)};
      Run(op);
      ranks.push_back(
          {op.logits, op.targets, range, statistics, kScale, Output(1, tokens, DType::kF32)});
    }
    for (const op::CrossEntropy& op : ranks) {
      Run(op);
      EXPECT_TRUE(Matches(op.losses, losses, SumSlack(8)));
      EXPECT_TRUE(Matches(op.logits, part_of(gradient, op.range, 0), SumSlack(1, kScale)));
    }
  }
}

// Each of a GPU's threads takes several packs of a long row. Only every 97th logit is large enough
// to count, so the sum is a short one.
TEST_P(OpTest, CrossEntropyFindsEveryPartOfALongRow) {
  constexpr int32_t kVocabulary = 10243, kPadded = 10368, kSpacing = 97, kTarget = 70 * kSpacing;
  const Matrix large = Random(1, kVocabulary);
  Matrix logits(1, kPadded, -1000), gradient(1, kPadded);
  double sum = 0;
  for (int64_t c = 0; c < kVocabulary; c += kSpacing) {
    logits(0, c) = large(0, c);
    sum += std::exp(large(0, c));
  }
  for (int64_t c = 0; c < kVocabulary; ++c)
    gradient(0, c) = std::exp(logits(0, c)) / sum - (c == kTarget ? 1 : 0);

  const op::LogitStatistics first = {
      Put(logits), PutIntegers({kTarget}), {0, kVocabulary}, Output(1, 3, DType::kF32)};
  const op::CrossEntropy second = {
      first.logits, first.targets, first.range, first.statistics, 1, Output(1, 1, DType::kF32)};
  Run(first);
  Run(second);
  EXPECT_TRUE(
      Matches(second.losses, Matrix(1, 1, std::log(sum) - logits(0, kTarget)), SumSlack(8)));
  EXPECT_TRUE(Matches(second.logits, gradient, SumSlack(8)));
}

TEST_P(OpTest, ABadLogitGivesALossThatIsNotFinite) {
  Matrix logits = Random(3, 21);
  logits(0, 20) = kInf;
  logits(1, 2) = kNan;
  const op::VocabularyRange range = {0, 21};
  const op::CrossEntropy op = {Put(logits), PutIntegers({5, 5, 5}),
                               range,       Output(3, 3, DType::kF32),
                               1,           Output(1, 3, DType::kF32)};
  Run(op::LogitStatistics{op.logits, op.targets, range, op.statistics});
  Run(op);
  const Matrix losses = Get(op.losses);
  EXPECT_FALSE(std::isfinite(losses(0, 0)));
  EXPECT_FALSE(std::isfinite(losses(0, 1)));
  EXPECT_TRUE(std::isfinite(losses(0, 2)));
}

}  // namespace
}  // namespace lockstep
