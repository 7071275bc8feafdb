// Converts the description of packed documents to the form that cuDNN takes, and back. Only a few
// numbers for each token move: cuDNN reads the queries, keys and values where they are.
#include "kernels/cuda/simt.cuh"
#include "kernels/positions.h"

namespace lockstep::cuda {
namespace {

// Each block takes one head of one document.
struct Slice {
  explicit Slice(const DocumentSlice& slice)
      : positions(slice.op.documents, slice.op.y.rows(), slice.op.length),
        first_document(slice.first_document),
        first_head(slice.first_head),
        heads(slice.heads),
        all_heads(slice.op.heads),
        sequence_length(slice.op.length),
        longest(slice.statistics.cols()),
        log_sum_exps(As<float>(slice.op.log_sum_exp)),
        statistics(As<float>(slice.statistics)) {}

  __device__ int64_t document() const { return blockIdx.x / heads; }
  __device__ int64_t Start(int64_t index) const {
    const int64_t all = positions.documents();
    return positions.Start(first_document + index < all ? first_document + index : all);
  }
  __device__ int64_t length() const { return Start(document() + 1) - Start(document()); }

  // These two return the block's first log-sum-exp: in the op's tensor, and in cuDNN's.
  __device__ float* ours() const {
    const int64_t start = Start(document());
    const int64_t row = start / sequence_length * all_heads + first_head + blockIdx.x % heads;
    return log_sum_exps + row * sequence_length + start % sequence_length;
  }
  __device__ float* theirs() const { return statistics + blockIdx.x * longest; }

  Positions positions;
  int64_t first_document, first_head, heads, all_heads, sequence_length, longest;
  float *log_sum_exps, *statistics;
};

struct Lists {
  int32_t* lengths;
  int64_t *qkv_offsets, *y_offsets;
  int64_t documents, qkv_width, y_width;
};

__global__ void __launch_bounds__(kThreads, 1)
    DescribeDocuments(Slice slice, Lists lists, bool backward) {
  for (int64_t i = threadIdx.x; blockIdx.x == 0 && i <= lists.documents; i += kThreads) {
    lists.qkv_offsets[i] = slice.Start(i) * lists.qkv_width;
    lists.y_offsets[i] = slice.Start(i) * lists.y_width;
    if (i < lists.documents)
      lists.lengths[i] = static_cast<int32_t>(slice.Start(i + 1) - slice.Start(i));
  }
  // cuDNN reads whole tiles, so what lies past a document's end must be finite too.
  for (int64_t i = threadIdx.x; backward && i < slice.longest; i += kThreads)
    slice.theirs()[i] = i < slice.length() ? slice.ours()[i] : 0;
}

__global__ void __launch_bounds__(kThreads) KeepStatistics(Slice slice) {
  for (int64_t i = threadIdx.x; i < slice.length(); i += kThreads)
    slice.ours()[i] = slice.theirs()[i];
}

}  // namespace

void LaunchDescribeDocuments(Queue& queue, const DocumentSlice& slice, bool backward) {
  LaunchBlocks(
      queue, backward ? slice.statistics.rows() : 1, DescribeDocuments, Slice(slice),
      {As<int32_t>(slice.lengths), As<int64_t>(slice.qkv_offsets), As<int64_t>(slice.y_offsets),
       slice.lengths.size(), slice.op.qkv.cols(), slice.op.y.cols()},
      backward);
}

void LaunchKeepStatistics(Queue& queue, const DocumentSlice& slice) {
  LaunchBlocks(queue, slice.statistics.rows(), KeepStatistics, Slice(slice));
}

}  // namespace lockstep::cuda
