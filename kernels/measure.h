// The last stage of op::Measure, for all back ends.
#pragma once

#include <cstdint>

#include "kernels/ops.h"

#ifdef __CUDACC__
#define LOCKSTEP_HOST_AND_DEVICE __host__ __device__
#else
#define LOCKSTEP_HOST_AND_DEVICE
#endif

namespace lockstep {

// What one tensor, or a piece of it, adds to the totals.
struct Measured {
  uint32_t largest_bits = 0;
  uint32_t checksum = 0;
  int64_t tiny = 0;

  LOCKSTEP_HOST_AND_DEVICE void Include(const Measured& piece) {
    if (piece.largest_bits > largest_bits) largest_bits = piece.largest_bits;
    checksum += piece.checksum;
    tiny += piece.tiny;
  }

  // Requires that it covers all `count` values of the tensor.
  LOCKSTEP_HOST_AND_DEVICE void AddTo(double* totals, int64_t count) const {
    using op::Measure;
    if (largest_bits > totals[Measure::kLargestBits]) totals[Measure::kLargestBits] = largest_bits;
    totals[Measure::kTiny] += static_cast<double>(tiny);
    totals[Measure::kCount] += static_cast<double>(count);
    totals[Measure::kChecksum] = 31 * static_cast<uint32_t>(totals[Measure::kChecksum]) + checksum;
  }
};

}  // namespace lockstep
