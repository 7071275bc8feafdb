// Packs rows of any sizes into samples of one size. A run's samples follow from these functions, so
// their results must never change.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "base/random.h"

namespace lockstep {

// What one sample holds at most. No row is larger.
struct Capacity {
  int32_t positions = 0;
  int32_t rows = 0;
};

class Packed {
 public:
  Packed() = default;
  explicit Packed(std::span<const int32_t> sample_of_row);

  int64_t samples() const { return std::ssize(starts_) - 1; }
  std::span<const int32_t> RowsOf(int64_t sample) const {
    return std::span(rows_).subspan(starts_[sample], starts_[sample + 1] - starts_[sample]);
  }
  int32_t most_rows() const { return most_rows_; }

 private:
  std::vector<int32_t> rows_;  // By sample.
  std::vector<int32_t> starts_ = {0};
  int32_t most_rows_ = 0;
};

// Keeps the rows near their order: each goes in the first of the latest samples that has room.
Packed PackInOrder(std::span<const int32_t> sizes, Capacity capacity);

// Takes the largest rows first, and puts each in the fullest sample that has room. `key` orders
// rows of one size, so the number of samples does not depend on it.
Packed PackTightly(std::span<const int32_t> sizes, Capacity capacity, RandomKey key);

// Deals the rows of random pairs of samples anew, wherever they still fit in the two.
Packed Remix(const Packed& packed, std::span<const int32_t> sizes, Capacity capacity,
             RandomKey key);

}  // namespace lockstep
