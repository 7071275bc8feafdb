// Cross-entropy, with a block for each token. The logits are read twice and written once.
#include "kernels/cuda/softmax.cuh"

namespace lockstep::cuda {
namespace {

struct Statistics {
  Normalizer normalizer;
  float target;
};

template <typename T>
__global__ void __launch_bounds__(kThreads)
    LogitStatistics(const T* logits, int64_t stride, const int32_t* targets,
                    op::VocabularyRange range, Statistics* statistics) {
  __shared__ float largest_staging[kWarps];
  __shared__ float sum_staging[kWarps];
  const T* row = logits + blockIdx.x * stride;
  Normalizer own;
  own.AddRow(row, threadIdx.x * kPack, kThreads * kPack, range.count);
  const float largest = AcrossBlock(own.largest, largest_staging, Larger());
  const float sum = AcrossBlock(own.SumAgainst(largest), sum_staging);
  if (threadIdx.x != 0) return;
  const int32_t target = targets[blockIdx.x];
  statistics[blockIdx.x] = {
      {largest, sum}, range.Contains(target) ? static_cast<float>(row[target - range.first]) : 0};
}

struct LossArguments {
  const int32_t* targets;
  op::VocabularyRange range;
  const Statistics* statistics;
  int64_t ranks, tokens, stride;
  float gradient_scale;
  float* losses;
};

template <typename T>
__global__ void __launch_bounds__(kThreads) CrossEntropy(T* logits, LossArguments a) {
  const Statistics* parts = a.statistics + blockIdx.x;
  Normalizer whole;
  float target_logit = 0;
  for (int64_t rank = 0; rank < a.ranks; ++rank)
    whole.largest = fmaxf(whole.largest, parts[rank * a.tokens].normalizer.largest);
  for (int64_t rank = 0; rank < a.ranks; ++rank) {
    whole.sum += parts[rank * a.tokens].normalizer.SumAgainst(whole.largest);
    target_logit += parts[rank * a.tokens].target;
  }
  const int32_t target = a.targets[blockIdx.x];
  if (threadIdx.x == 0)
    a.losses[blockIdx.x] = target < 0 ? 0 : logf(whole.sum) + (whole.largest - target_logit);

  T* row = logits + blockIdx.x * a.stride;
  const int64_t live = target < 0 ? 0 : a.range.count;
  const float share = 1 / whole.sum;
  for (int64_t col = threadIdx.x * kPack; col < a.stride; col += kThreads * kPack) {
    Pack values = Load(row, col, a.stride);
    LOCKSTEP_FOR_PACK(i) {
      const float one_hot = col + i == target - a.range.first ? 1 : 0;
      values.at[i] = col + i < live
                         ? (expf(values.at[i] - whole.largest) * share - one_hot) * a.gradient_scale
                         : 0;
    }
    Store(values, row, col, a.stride);
  }
}

}  // namespace

void Launch(Queue& queue, const op::LogitStatistics& op) {
  WithType(op.logits.dtype(), [&]<typename T>(T) {
    LaunchBlocks(queue, op.logits.rows(), LogitStatistics<T>, As<T>(op.logits), op.logits.cols(),
                 As<int32_t>(op.targets), op.range, As<Statistics>(op.statistics));
  });
}

void Launch(Queue& queue, const op::CrossEntropy& op) {
  const int64_t tokens = op.logits.rows();
  const LossArguments arguments = {As<int32_t>(op.targets),
                                   op.range,
                                   As<Statistics>(op.statistics),
                                   op.statistics.rows() / tokens,
                                   tokens,
                                   op.logits.cols(),
                                   op.gradient_scale,
                                   As<float>(op.losses)};
  WithType(op.logits.dtype(), [&]<typename T>(T) {
    LaunchBlocks(queue, tokens, CrossEntropy<T>, As<T>(op.logits), arguments);
  });
}

}  // namespace lockstep::cuda
