// The backward pass of layer norm for rows of any width, from two reads of x and d_y: one for the
// parameters' gradients, and one, with a warp for each row, for d_x.
#include "kernels/cuda/norm_backward.cuh"

namespace lockstep::cuda {
namespace {

template <typename T>
__device__ Pack GainedGradient(const NormBackwardArguments<T>& a, int64_t row, int64_t col) {
  Pack g = Load(a.d_y + row * a.width, col, a.width);
  const Pack gains = a.gain.At(col, a.width);
  LOCKSTEP_FOR_PACK(i) g.at[i] *= gains.at[i];
  return g;
}

// With n the normalised row and g = d_y gain: d_x = (g - mean(g) - n mean(g n)) / deviation.
template <typename T>
__global__ void __launch_bounds__(kThreads) NormBackward(NormBackwardArguments<T> a) {
  const int64_t row = WarpInGrid();
  if (row >= a.rows) return;
  float sum_g = 0;
  float sum_gn = 0;
  for (int64_t col = Lane() * kPack; col < a.width; col += kStrip) {
    const Pack n = a.Normalized(row, col);
    const Pack g = GainedGradient(a, row, col);
    LOCKSTEP_FOR_PACK(i) {
      sum_g += g.at[i];
      sum_gn += g.at[i] * n.at[i];
    }
  }
  const float mean_g = a.centered ? AcrossWarp(sum_g) / a.width : 0;
  const float mean_gn = AcrossWarp(sum_gn) / a.width;
  for (int64_t col = Lane() * kPack; col < a.width; col += kStrip) {
    const Pack n = a.Normalized(row, col);
    const Pack g = GainedGradient(a, row, col);
    Pack d_x = a.d_residual != nullptr ? Load(a.d_residual + row * a.width, col, a.width) : Pack{};
    LOCKSTEP_FOR_PACK(i)
    d_x.at[i] += (g.at[i] - mean_g - n.at[i] * mean_gn) * a.statistics[2 * row + 1];
    Store(d_x, a.d_x + row * a.width, col, a.width);
  }
}

// The first stage of both parameters' gradients, from one read of x and d_y.
template <typename T>
__global__ void __launch_bounds__(kThreads) NormPartials(NormBackwardArguments<T> a, Bands bands) {
  __shared__ StripStaging gain_staging;
  __shared__ StripStaging shift_staging;
  Pack d_gain = {};
  Pack d_shift = {};
  bands.ForEachPack([&](int64_t row, int64_t col) {
    const Pack n = a.Normalized(row, col);
    const Pack d_y = Load(a.d_y + row * a.width, col, a.width);
    LOCKSTEP_FOR_PACK(i) d_gain.at[i] += d_y.at[i] * n.at[i];
    d_shift = d_shift + d_y;
  });
  if (a.d_gains != nullptr) bands.StorePartial(AcrossWarps(d_gain, gain_staging), a.d_gains);
  if (a.d_shifts != nullptr) bands.StorePartial(AcrossWarps(d_shift, shift_staging), a.d_shifts);
}

}  // namespace

void LaunchInTwoPasses(Queue& queue, const op::NormBackward& op, Tensor partials) {
  const Bands bands(op.x);
  const Tensor d_gains = partials.Rows(0, bands.count);
  const Tensor d_shifts = partials.Rows(bands.count, bands.count);
  WithType(op.x.dtype(), [&]<typename T>(T) {
    const NormBackwardArguments<T> arguments(op, d_gains, d_shifts);
    if (op.d_gain || op.d_shift)
      LaunchBlocks(queue, bands.blocks(), NormPartials<T>, arguments, bands);
    LaunchBlocks(queue, CeilDiv(op.x.rows(), kWarps), NormBackward<T>, arguments);
  });
  LaunchAddPartials(queue, d_gains, op.write, op.d_gain, op.d_shift);
}

}  // namespace lockstep::cuda
