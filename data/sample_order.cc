#include "data/sample_order.h"

#include <bit>
#include <utility>

namespace lockstep {

// A Feistel network permutes the next power of four. Applied again until the result is a sample,
// which takes under four turns on average, it permutes the samples.
int64_t SampleOrder::At(int64_t drawn) const {
  constexpr int kRounds = 8;
  uint64_t index = drawn % samples_;
  if (!shuffle_) return static_cast<int64_t>(index);

  const RandomKey epoch = key_.For(drawn / samples_);
  const int half_bits = (std::bit_width(static_cast<uint64_t>(samples_)) + 1) / 2;
  const uint64_t mask = (uint64_t{1} << half_bits) - 1;
  do {
    uint64_t left = index >> half_bits;
    uint64_t right = index & mask;
    for (int round = 0; round < kRounds; ++round) {
      left = std::exchange(right, left ^ (epoch.For(round).Bits(right) & mask));
    }
    index = left << half_bits | right;
  } while (std::cmp_greater_equal(index, samples_));
  return static_cast<int64_t>(index);
}

}  // namespace lockstep
