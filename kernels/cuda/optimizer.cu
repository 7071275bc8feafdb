// The two passes over the gradients: op::Scan, and op::Update, which is AdamW. One launch covers a
// chunk of segments.
#include "kernels/adamw.h"
#include "kernels/cuda/simt.cuh"
#include "kernels/segments.h"

namespace lockstep::cuda {
namespace {

// Four packs for each thread are enough work to hide the cost of finding the segment, and of the
// scan's sum across the block.
static_assert(kPieceSize == 4 * kThreads * kPack);

// The segments, cut into a piece for each block. As a __grid_constant__ argument it is indexed in
// constant memory, and never copied to a thread's stack.
struct Pieces {
  explicit Pieces(std::span<const op::Segment> list) {
    CHECK_LE(list.size(), kSegmentsPerChunk);
    for (const op::Segment& segment : list) {
      segments[count] = segment;
      first_block[count + 1] = first_block[count] + CeilDiv(segment.size, kPieceSize);
      ++count;
    }
  }

  int64_t blocks() const { return first_block[count]; }

  __device__ op::Segment OfBlock() const {
    int index = 0;
    while (blockIdx.x >= first_block[index + 1]) ++index;
    const int64_t skipped = (blockIdx.x - first_block[index]) * kPieceSize;
    const int64_t left = segments[index].size - skipped;
    return {segments[index].offset + skipped, left < kPieceSize ? left : kPieceSize,
            segments[index].decay};
  }

  int count = 0;
  op::Segment segments[kSegmentsPerChunk];
  int64_t first_block[kSegmentsPerChunk + 1] = {};
};

// The squares are doubles, because a finite gradient of 1e20 would overflow fp32.
template <typename G>
__global__ void __launch_bounds__(kThreads)
    ScanPieces(const __grid_constant__ Pieces pieces, const G* gradients, double* partials) {
  __shared__ double staging[kWarps];
  const op::Segment piece = pieces.OfBlock();
  double sum = 0;
#pragma unroll 4
  for (int64_t col = threadIdx.x * kPack; col < piece.size; col += kThreads * kPack) {
    const Pack values = Load(gradients + piece.offset, col, piece.size);
    LOCKSTEP_FOR_PACK(i) sum += static_cast<double>(values.at[i]) * values.at[i];
  }
  sum = AcrossBlock(sum, staging);
  if (threadIdx.x == 0) partials[blockIdx.x] = sum;
}

// Each block adds up the partial sums of one segment.
__global__ void __launch_bounds__(kThreads)
    SumPieces(const __grid_constant__ Pieces pieces, const double* partials, double* sums) {
  __shared__ double staging[kWarps];
  double sum = 0;
  for (int64_t i = pieces.first_block[blockIdx.x] + threadIdx.x;
       i < pieces.first_block[blockIdx.x + 1]; i += kThreads)
    sum += partials[i];
  sum = AcrossBlock(sum, staging);
  if (threadIdx.x == 0) sums[blockIdx.x] = sum;
}

template <typename T, typename G>
__global__ void __launch_bounds__(kThreads)
    Update(const __grid_constant__ Pieces pieces, AdamWConstants c, const G* gradients,
           float* masters, float* ms, float* vs, T* weights, double* partials) {
  __shared__ float staging[kWarps];
  float moved = 0;
  const op::Segment piece = pieces.OfBlock();
  const int64_t end = piece.offset + piece.size;
  const float shrink = piece.decay ? c.shrink : 1;
  for (int64_t col = piece.offset + threadIdx.x * kPack; col < end; col += kThreads * kPack) {
    const Pack gradient = Load(gradients, col, end);
    Pack master = Load(masters, col, end);
    Pack m = Load(ms, col, end);
    Pack v = Load(vs, col, end);
    LOCKSTEP_FOR_PACK(i) {
      const float g = gradient.at[i] * c.inverse_scale * c.clip;
      m.at[i] = c.beta1 * m.at[i] + c.one_minus_beta1 * g;
      v.at[i] = c.beta2 * v.at[i] + c.one_minus_beta2 * g * g;
      const float before = master.at[i];
      master.at[i] = master.at[i] * shrink -
                     c.step_size * (m.at[i] / (sqrtf(v.at[i]) * c.v_correction + c.epsilon));
      moved += (master.at[i] - before) * (master.at[i] - before);
    }
    Store(m, ms, col, end);
    Store(v, vs, col, end);
    Store(master, masters, col, end);
    if (weights != nullptr) Store(master, weights, col, end);
  }
  if (partials == nullptr) return;
  moved = AcrossBlock(moved, staging);
  if (threadIdx.x == 0) partials[blockIdx.x] = moved;
}

}  // namespace

void Launch(Queue& queue, const op::Scan& op, Tensor partials) {
  // The launches of a stream run in order, so all chunks can use the same `partials`.
  ForEachChunk(op.segments, [&](std::span<const op::Segment> chunk, size_t first) {
    const Pieces pieces(chunk);
    WithType(op.gradients.dtype(), [&]<typename G>(G) {
      LaunchBlocks(queue, pieces.blocks(), ScanPieces<G>, pieces, As<G>(op.gradients),
                   As<double>(partials));
    });
    LaunchBlocks(queue, pieces.count, SumPieces, pieces, As<double>(partials),
                 As<double>(op.sums) + first);
  });
}

void Launch(Queue& queue, const op::Update& op, Tensor partials) {
  ForEachChunk(op.segments, [&](std::span<const op::Segment> chunk, size_t first) {
    const Pieces pieces(chunk);
    WithTypes(op.weights ? op.weights.dtype() : DType::kF32, op.gradients.dtype(),
              [&]<typename T, typename G>(T, G) {
                LaunchBlocks(queue, pieces.blocks(), Update<T, G>, pieces, ConstantsOf(op),
                             As<G>(op.gradients), As<float>(op.master), As<float>(op.m),
                             As<float>(op.v), As<T>(op.weights), As<double>(partials));
              });
    if (!op.moved) return;
    LaunchBlocks(queue, pieces.count, SumPieces, pieces, As<double>(partials),
                 As<double>(op.moved) + first);
  });
}

}  // namespace lockstep::cuda
