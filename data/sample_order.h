// The order in which a run takes its samples.
#pragma once

#include <cstdint>

#include "base/random.h"

namespace lockstep {

// The order is a function of the seed alone, and takes constant memory. Each epoch visits every
// sample once.
class SampleOrder {
 public:
  SampleOrder(int64_t samples, bool shuffle, uint64_t seed)
      : samples_(samples), shuffle_(shuffle), key_(RandomKey(seed).For("shuffle")) {}

  // Returns the sample that the run takes after `drawn` others.
  int64_t At(int64_t drawn) const;

 private:
  int64_t samples_;
  bool shuffle_;
  RandomKey key_;
};

}  // namespace lockstep
