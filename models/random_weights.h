// The seeded weights that a parameter starts from if no file has it.
#pragma once

#include <cstdint>

#include "base/random.h"
#include "models/parameter.h"

namespace lockstep {

// A value depends only on the seed, its tensor's name and its place in that tensor, so every layout
// starts from the same model. `parameter` must outlive this object.
class RandomWeights {
 public:
  RandomWeights(uint64_t seed, const Parameter& parameter)
      : parameter_(parameter), key_(RandomKey(seed).For("weights").For(parameter.name)) {}

  // Fills `out` with row number `row` of a box of the logical tensor.
  void DrawRow(const Box& box, int64_t row, float* out) const;

 private:
  const Parameter& parameter_;
  const RandomKey key_;
};

}  // namespace lockstep
