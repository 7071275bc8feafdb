#include "models/random_weights.h"

#include <cmath>
#include <numbers>

namespace lockstep {
namespace {

// Box and Muller's method, on two uniform values of 24 bits.
float Normal(uint64_t bits) {
  const float radius = static_cast<float>((bits >> 40) + 1) * 0x1p-24F;
  const float turn = static_cast<float>(bits & 0xFFFFFF) * 0x1p-24F;
  return std::sqrt(-2 * std::log(radius)) * std::cos(2 * std::numbers::pi_v<float> * turn);
}

// Like Normal, it has a mean of 0 and a deviation of 1.
float Uniform(uint64_t bits) {
  return std::numbers::sqrt3_v<float> * (static_cast<float>(bits >> 40) * 0x1p-23F - 1);
}

}  // namespace

void RandomWeights::DrawRow(const Box& box, int64_t row, float* out) const {
  const int64_t first = (box.rows.first + row) * parameter_.shape.back() + box.cols.first;
  for (int64_t col = 0; col < box.cols.count; ++col) {
    const uint64_t bits = key_.Bits(first + col);
    const float drawn = parameter_.uniform ? Uniform(bits) : Normal(bits);
    out[col] = static_cast<float>(parameter_.mean + parameter_.deviation * drawn);
  }
}

}  // namespace lockstep
