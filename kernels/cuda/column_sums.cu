#include "kernels/cuda/column_sums.cuh"

#include <utility>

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
    AddPartials(const float* partials, int64_t rows, int64_t width, unsigned strips,
                op::Write write, Sum* sums, Sum* more_sums) {
  __shared__ StripStaging staging;
  const bool more = blockIdx.x >= strips;
  const float* own = more ? partials + rows * width : partials;
  AddRowsToStrip(
      rows, [&](int64_t row) { return own + row * width; }, blockIdx.x % strips, width,
      more ? more_sums : sums, write, staging);
}

}  // namespace

void LaunchAddPartials(Queue& queue, Tensor partials, op::Write write, Tensor sums,
                       Tensor more_sums) {
  if (!sums) {
    if (!more_sums) return;
    partials = {As<float>(partials) + partials.size(), DType::kF32, partials.rows(),
                partials.cols()};
    std::swap(sums, more_sums);
  }
  const int64_t strips = CeilDiv(partials.cols(), kStrip);
  WithType(sums.dtype(), [&]<typename Sum>(Sum) {
    LaunchBlocks(queue, more_sums ? 2 * strips : strips, AddPartials<Sum>, As<float>(partials),
                 partials.rows(), partials.cols(), static_cast<unsigned>(strips), write,
                 As<Sum>(sums), As<Sum>(more_sums));
  });
}

void LaunchAddColumnSums(Queue& queue, Tensor values, op::Write write, Tensor sums,
                         Tensor partials) {
  const Bands bands(values);
  WithType(values.dtype(), [&]<typename T>(T) {
    LaunchBlocks(queue, bands.blocks(), SumBands<T>, As<T>(values), bands, As<float>(partials));
  });
  LaunchAddPartials(queue, partials.Rows(0, bands.count), write, sums);
}

}  // namespace lockstep::cuda
