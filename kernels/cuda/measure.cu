// op::Measure, the pass behind the guard's probes.
#include "kernels/cuda/simt.cuh"
#include "kernels/measure.h"

namespace lockstep::cuda {
namespace {

struct Most {
  __device__ double operator()(double a, double b) const { return a > b ? a : b; }
};

// Every thread must call it. A double holds each of these whole numbers, and their sums, exactly.
__device__ Measured AcrossBlock(const Measured& own) {
  __shared__ double staging[3][kWarps];
  const double largest = cuda::AcrossBlock<double>(own.largest_bits, staging[0], Most());
  const double checksum = cuda::AcrossBlock<double>(own.checksum, staging[1]);
  const double tiny = cuda::AcrossBlock(static_cast<double>(own.tiny), staging[2]);
  return {static_cast<uint32_t>(largest), static_cast<uint32_t>(static_cast<uint64_t>(checksum)),
          static_cast<int64_t>(tiny)};
}

template <typename T>
__global__ void __launch_bounds__(kThreads)
    MeasurePieces(const T* values, int64_t size, int64_t blocks, uint32_t smallest_normal,
                  Measured* pieces) {
  Measured own;
  for (int64_t col = ThreadInGrid() * kPack; col < size; col += blocks * kThreads * kPack) {
    const Pack pack = Load(values, col, size);
    LOCKSTEP_FOR_PACK(i) {
      uint32_t bits = 0;
      memcpy(&bits, &pack.at[i], sizeof bits);
      const uint32_t magnitude = bits & 0x7FFFFFFF;
      own.Include({magnitude, bits * static_cast<uint32_t>(2 * (col + i) + 1),
                   col + i < size && magnitude < smallest_normal ? 1 : 0});
    }
  }
  own = AcrossBlock(own);
  if (threadIdx.x == 0) pieces[blockIdx.x] = own;
}

__global__ void __launch_bounds__(kThreads)
    AddPiecesToTotals(const Measured* pieces, int64_t blocks, int64_t size, double* totals) {
  Measured own;
  for (int64_t i = threadIdx.x; i < blocks; i += kThreads) own.Include(pieces[i]);
  own = AcrossBlock(own);
  if (threadIdx.x == 0) own.AddTo(totals, size);
}

}  // namespace

void Launch(Queue& queue, const op::Measure& op, Tensor partials) {
  const int64_t size = op.values.size();
  const int64_t blocks = std::min(partials.rows(), CeilDiv(size, kPieceSize));
  WithType(op.values.dtype(), [&]<typename T>(T) {
    LaunchBlocks(queue, blocks, MeasurePieces<T>, As<T>(op.values), size, blocks,
                 op.smallest_normal_bits(), As<Measured>(partials));
  });
  LaunchBlocks(queue, 1, AddPiecesToTotals, As<Measured>(partials), blocks, size,
               As<double>(op.totals));
}

}  // namespace lockstep::cuda
