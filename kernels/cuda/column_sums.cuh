// Sums down the columns of a tall matrix, in two stages.
#pragma once

#include "kernels/cuda/simt.cuh"

namespace lockstep::cuda {

// In the first stage a block sums one band of rows over one strip of columns.
struct Bands {
  explicit Bands(const Tensor& matrix)
      : rows(matrix.rows()),
        width(matrix.cols()),
        count(BandsOf(rows)),
        height(CeilDiv(rows, count)),
        strips(CeilDiv(width, kStrip)) {}

  int64_t blocks() const { return count * strips; }

  // Calls visit(row, col) for this thread's packs.
  template <typename Visit>
  __device__ void ForEachPack(Visit visit) const {
    const int64_t first = blockIdx.x / strips * height;
    const int64_t end = first + height < rows ? first + height : rows;
    const int64_t col = blockIdx.x % strips * kStrip + Lane() * kPack;
    if (col >= width) return;
#pragma unroll 2
    for (int64_t row = first + Warp(); row < end; row += kWarps) visit(row, col);
  }

  // Stores this block's sums. `total` is from AcrossWarps, and `partials` is [count, width].
  __device__ void StorePartial(float total, float* partials) const {
    const int64_t col = blockIdx.x % strips * kStrip + threadIdx.x;
    if (col < width) partials[blockIdx.x / strips * width + col] = total;
  }

  int64_t rows, width, count, height, strips;
};

// The second stage: sums = round(sums + the column sums of partials). With `more_sums`, the same
// launch does likewise for as many rows again, which follow `partials` in memory. Either of the two
// may be absent, and its rows are then not read.
void LaunchAddPartials(Queue& queue, Tensor partials, op::Write write, Tensor sums,
                       Tensor more_sums = {});

}  // namespace lockstep::cuda
