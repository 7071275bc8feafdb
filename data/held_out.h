// Which of a source's rows or samples are held out for validation.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>

#include "absl/numeric/int128.h"
#include "base/random.h"

namespace lockstep {

// The items are divided into equal stretches, and the seed picks one item of each. So those that
// are held out come from all over the source, and no list of them is needed.
class HeldOut {
 public:
  // At least one item is kept.
  HeldOut(int64_t items, double share, uint64_t seed)
      : items_(items), key_(RandomKey(seed).For("held out")) {
    constexpr double kRounding = 1e-12;  // In doubles, 0.07 of 100 is more than 7.
    const auto wanted = static_cast<int64_t>(std::ceil(share * items * (1 - kRounding)));
    held_ = std::min(wanted, std::max<int64_t>(items - 1, 0));
  }

  int64_t held() const { return held_; }
  int64_t kept() const { return items_ - held_; }

  // These return the item that has `index` others of its kind before it.
  int64_t Held(int64_t index) const {
    const auto width = static_cast<uint64_t>(Start(index + 1) - Start(index));
    return Start(index) + static_cast<int64_t>(key_.Bits(index) % width);
  }
  int64_t Kept(int64_t index) const {
    int64_t least = 0, most = held_;  // Of the held items that come before it.
    while (least < most) {
      const int64_t middle = (least + most) / 2;
      if (Held(middle) - middle <= index) {
        least = middle + 1;
      } else {
        most = middle;
      }
    }
    return index + least;
  }

 private:
  int64_t Start(int64_t stretch) const {
    return static_cast<int64_t>(absl::int128(stretch) * items_ / held_);
  }

  int64_t items_;
  RandomKey key_;
  int64_t held_ = 0;
};

}  // namespace lockstep
