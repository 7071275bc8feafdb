// GELU, fused with the bias that is added before it, in the forward and the backward pass.
#include "kernels/cuda/column_sums.cuh"

namespace lockstep::cuda {
namespace {

// Each warp takes a strip of one row, so all its lanes get the same row from the division.
template <typename T>
__global__ void __launch_bounds__(kThreads)
    BiasGelu(T* y, const T* bias, T* activated, int64_t rows, int64_t width, int64_t strips) {
  const int64_t row = WarpInGrid() / strips;
  const int64_t col = (WarpInGrid() - row * strips) * kStrip + Lane() * kPack;
  if (row >= rows || col >= width) return;
  Pack values = Load(y + row * width, col, width);
  if (bias != nullptr) values = Store(values + Load(bias, col, width), y + row * width, col, width);
  if (activated == nullptr) return;
  LOCKSTEP_FOR_PACK(i) values.at[i] *= GeluGate(values.at[i]);
  Store(values, activated + row * width, col, width);
}

template <typename T>
__global__ void __launch_bounds__(kThreads)
    GeluBackward(const T* y, T* gradient, Bands bands, float* partials) {
  __shared__ StripStaging staging;
  Pack sum = {};
  bands.ForEachPack([&](int64_t row, int64_t col) {
    const Pack inputs = Load(y + row * bands.width, col, bands.width);
    Pack values = Load(gradient + row * bands.width, col, bands.width);
    LOCKSTEP_FOR_PACK(i) values.at[i] *= GeluSlope(inputs.at[i]);
    sum = sum + Store(values, gradient + row * bands.width, col, bands.width);
  });
  if (partials != nullptr) bands.StorePartial(AcrossWarps(sum, staging), partials);
}

}  // namespace

void LaunchBiasGelu(Queue& queue, Tensor y, Tensor bias, Tensor activated) {
  const int64_t strips = CeilDiv(y.cols(), kStrip);
  WithType(y.dtype(), [&]<typename T>(T) {
    LaunchBlocks(queue, CeilDiv(y.rows() * strips, kWarps), BiasGelu<T>, As<T>(y), As<T>(bias),
                 As<T>(activated), y.rows(), y.cols(), strips);
  });
}

void Launch(Queue& queue, const op::GeluBackward& op, Tensor partials) {
  const Bands bands(op.y);
  WithType(op.y.dtype(), [&]<typename T>(T) {
    LaunchBlocks(queue, bands.blocks(), GeluBackward<T>, As<T>(op.y), As<T>(op.gradient), bands,
                 op.d_bias ? As<float>(partials) : nullptr);
  });
  LaunchAddPartials(queue, partials.Rows(0, bands.count), op.write, op.d_bias);
}

}  // namespace lockstep::cuda
