#include "kernels/cuda/column_sums.cuh"

namespace lockstep::cuda {
namespace {

template <typename T>
__global__ void __launch_bounds__(kThreads)
    SumBands(const T* values, Bands bands, float* partials) {
  __shared__ StripStaging staging;
  Pack sum = {};
  bands.ForEachPack([&](int64_t row, int64_t col) {
    sum = sum + Load(values + row * bands.width, col, bands.width);
  });
  bands.StorePartial(AcrossWarps(sum, staging), partials);
}

template <typename Sum>
__global__ void __launch_bounds__(kThreads)
    AddPartials(const float* partials, int64_t rows, int64_t width, Sum* sums) {
  __shared__ StripStaging staging;
  AddRowsToStrip(
      rows, [&](int64_t row) { return partials + row * width; }, blockIdx.x, width, sums, staging);
}

}  // namespace

void LaunchAddPartials(Queue& queue, Tensor partials, Tensor sums) {
  WithType(sums.dtype(), [&]<typename Sum>(Sum) {
    LaunchBlocks(queue, CeilDiv(partials.cols(), kStrip), AddPartials<Sum>, As<float>(partials),
                 partials.rows(), partials.cols(), As<Sum>(sums));
  });
}

void LaunchAddColumnSums(Queue& queue, Tensor values, Tensor sums, Tensor partials) {
  const Bands bands(values);
  WithType(values.dtype(), [&]<typename T>(T) {
    LaunchBlocks(queue, bands.blocks(), SumBands<T>, As<T>(values), bands, As<float>(partials));
  });
  LaunchAddPartials(queue, partials.Rows(0, bands.count), sums);
}

}  // namespace lockstep::cuda
