// The normaliser of a softmax, from one read of its inputs.
#pragma once

#include <cfloat>
#include <cmath>

#include "kernels/cuda/simt.cuh"

namespace lockstep::cuda {

// The largest value so far, and the sum of exp(value - largest). An inf or a NaN makes the sum NaN.
struct Normalizer {
  float largest = -FLT_MAX;  // Not -inf, whose difference from itself is NaN.
  float sum = 0;

  // Takes in one thread's packs of a row: from column `first`, every `stride` columns.
  template <typename T>
  __device__ void AddRow(const T* row, int64_t first, int64_t stride, int64_t width) {
    for (int64_t col = first; col < width; col += stride) Add(Load(row, col, width, -INFINITY));
  }

  __device__ void Add(const Pack& values) {
    float next = largest;
    LOCKSTEP_FOR_PACK(i) next = fmaxf(next, values.at[i]);
    sum = SumAgainst(next);
    largest = next;
    LOCKSTEP_FOR_PACK(i) sum += expf(values.at[i] - largest);
  }

  __device__ float SumAgainst(float other_largest) const {
    return sum * expf(largest - other_largest);
  }
};

}  // namespace lockstep::cuda
