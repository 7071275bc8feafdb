// Random numbers that are a function of a key and a counter. With no state to share or save, any
// rank of any layout can compute just the ones it needs.
#pragma once

#include <cstdint>
#include <string_view>

namespace lockstep {

class RandomKey {
 public:
  explicit constexpr RandomKey(uint64_t seed) : key_(Mix(seed)) {}

  // An independent key for one purpose.
  constexpr RandomKey For(uint64_t number) const { return RandomKey(Bits(number)); }
  constexpr RandomKey For(std::string_view name) const {
    RandomKey key = *this;
    for (const char letter : name) key = key.For(static_cast<uint8_t>(letter));
    return key;
  }

  // Output number `counter` of SplitMix64.
  constexpr uint64_t Bits(uint64_t counter) const {
    return Mix(key_ + (counter + 1) * 0x9E3779B97F4A7C15);
  }

 private:
  static constexpr uint64_t Mix(uint64_t x) {
    x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9;
    x = (x ^ (x >> 27)) * 0x94D049BB133111EB;
    return x ^ (x >> 31);
  }

  uint64_t key_;
};

}  // namespace lockstep
