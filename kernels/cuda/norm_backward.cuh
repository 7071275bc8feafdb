// The arguments that the one-pass and the two-pass kernels of a norm's backward pass share.
#pragma once

#include "kernels/cuda/column_sums.cuh"

namespace lockstep::cuda {

template <typename T>
struct NormBackwardArguments {
  NormBackwardArguments(const op::NormBackward& op, Tensor gain_partials, Tensor shift_partials)
      : x(As<T>(op.x)),
        gain{As<T>(op.gain), op.gain_offset},
        d_y(As<T>(op.d_y)),
        d_residual(As<T>(op.d_residual)),
        statistics(As<float>(op.statistics)),
        d_x(As<T>(op.d_x)),
        d_gains(op.d_gain ? As<float>(gain_partials) : nullptr),
        d_shifts(op.d_shift ? As<float>(shift_partials) : nullptr),
        rows(op.x.rows()),
        width(op.x.cols()),
        centered(op.centered) {}

  __device__ Pack Normalized(int64_t row, int64_t col) const {
    const float mean = statistics[2 * row];
    Pack n = Load(x + row * width, col, width, mean);
    LOCKSTEP_FOR_PACK(i) n.at[i] = (n.at[i] - mean) * statistics[2 * row + 1];
    return n;
  }

  const T* x;
  Gain<T> gain;
  const T *d_y, *d_residual;
  const float* statistics;
  T* d_x;
  float *d_gains, *d_shifts;  // [bands, width], or null for a gradient that is left out.
  int64_t rows, width;
  bool centered;
};

}  // namespace lockstep::cuda
