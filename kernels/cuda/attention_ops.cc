// Attention by chunks of queries: batched products, with a softmax kernel between them. Only one
// chunk's scores exist at a time, so memory is linear in the sequence length, and each chunk meets
// only the keys up to its own end.
#include <algorithm>
#include <cmath>

#include "base/status_macros.h"
#include "kernels/cuda/ops.h"

namespace lockstep::cuda {
namespace {

constexpr int64_t kChunk = AttentionBuffers::kChunk;
constexpr int64_t kStrideMultiple = AttentionBuffers::kStrideMultiple;

Operand Transposed(Operand operand) {
  operand.transposed = true;
  return operand;
}

struct Buffers : AttentionBuffers {
  Buffers(const op::Attention& op, Carver& scratch)
      : AttentionBuffers({op.y.rows() / op.length, op.length, op.heads, op.y.cols() / op.heads},
                         op.y.dtype(), scratch) {}

  // Each head's matrix in one part of `apart`, from row `first`.
  Operand Part(const Tensor& apart, int part, int64_t first = 0) const {
    return {apart.Rows(part * shape.sequences * shape.heads * shape.length + first, 1).data(),
            apart.dtype(), apart.cols(), shape.length * apart.cols()};
  }
};

// One chunk of queries, and the three shapes of product that it takes part in.
class Chunk {
 public:
  Chunk(const Buffers& buffers, int64_t first, Gemm& gemm)
      : shape_(buffers.shape),
        first_(first),
        queries_(std::min(kChunk, shape_.length - first)),
        keys_(first + queries_),
        batch_(shape_.sequences * shape_.heads),
        gemm_(gemm) {}

  Tensor Rows(const Tensor& scores) const {
    return scores.View(0, batch_ * queries_, RoundUp(keys_, kStrideMultiple));
  }
  ScoreChunk Describe(const Tensor& scores, const Tensor& log_sum_exp) const {
    return {first_, queries_, shape_.length, Rows(scores), log_sum_exp};
  }

  // scores = alpha by_query by_key'
  absl::Status Score(Operand by_query, Operand by_key, const Tensor& scores, float alpha) const {
    return gemm_.Run({by_query, Transposed(by_key), Batch(scores), queries_, keys_,
                      shape_.head_width, batch_, alpha});
  }
  // by_query = alpha scores by_key
  absl::Status SumOverKeys(const Tensor& scores, Operand by_key, Operand by_query,
                           float alpha) const {
    return gemm_.Run(
        {Batch(scores), by_key, by_query, queries_, shape_.head_width, keys_, batch_, alpha});
  }
  // by_key += alpha scores' by_query. The last chunk sees every key, so it goes first and only
  // sets.
  absl::Status SumOverQueries(const Tensor& scores, Operand by_query, Operand by_key,
                              float alpha) const {
    return gemm_.Run({Transposed(Batch(scores)), by_query, by_key, keys_, shape_.head_width,
                      queries_, batch_, alpha, keys_ == shape_.length ? 0.0F : 1.0F});
  }

 private:
  Operand Batch(const Tensor& scores) const {
    return {scores.data(), scores.dtype(), Rows(scores).cols(), queries_ * Rows(scores).cols()};
  }

  Heads shape_;
  int64_t first_, queries_, keys_, batch_;
  Gemm& gemm_;
};

enum Part : uint8_t { kQ, kK, kV };

float ScaleOf(const Heads& shape) { return 1 / std::sqrt(static_cast<float>(shape.head_width)); }

}  // namespace

absl::Status RunAttention(const op::Attention& op, Context& context) {
  Carver scratch(context.scratch.data());
  const Buffers b(op, scratch);
  RETURN_IF_ERROR(context.Require(scratch));
  LaunchSplitHeads(context.queue, b.shape, op.qkv, b.qkv);
  for (int64_t first = 0; first < op.length; first += kChunk) {
    const Chunk chunk(b, first, *context.gemm);
    RETURN_IF_ERROR(
        chunk.Score(b.Part(b.qkv, kQ, first), b.Part(b.qkv, kK), b.scores, ScaleOf(b.shape)));
    LaunchSoftmax(context.queue, chunk.Describe(b.scores, op.log_sum_exp), b.probabilities);
    RETURN_IF_ERROR(
        chunk.SumOverKeys(b.probabilities, b.Part(b.qkv, kV), b.Part(b.y, 0, first), 1));
  }
  LaunchJoinHeads(context.queue, b.shape, b.y, op.y);
  return absl::OkStatus();
}

absl::Status RunAttention(const op::AttentionBackward& op, Context& context) {
  Carver scratch(context.scratch.data());
  const Buffers b(op.forward, scratch);
  RETURN_IF_ERROR(context.Require(scratch));
  const float scale = ScaleOf(b.shape);
  LaunchSplitHeads(context.queue, b.shape, op.forward.qkv, b.qkv);
  LaunchSplitHeads(context.queue, b.shape, op.d_y, b.y);
  for (int64_t first = (b.shape.length - 1) / kChunk * kChunk; first >= 0; first -= kChunk) {
    const Chunk chunk(b, first, *context.gemm);
    const Operand q = b.Part(b.qkv, kQ, first);
    const Operand d_y = b.Part(b.y, 0, first);
    RETURN_IF_ERROR(chunk.Score(q, b.Part(b.qkv, kK), b.scores, scale));
    RETURN_IF_ERROR(chunk.Score(d_y, b.Part(b.qkv, kV), b.d_probabilities, 1));
    LaunchSoftmaxBackward(context.queue, chunk.Describe(b.scores, op.forward.log_sum_exp),
                          b.d_probabilities, b.probabilities, b.d_scores);
    RETURN_IF_ERROR(
        chunk.SumOverKeys(b.d_scores, b.Part(b.qkv, kK), b.Part(b.d_qkv, kQ, first), scale));
    RETURN_IF_ERROR(chunk.SumOverQueries(b.d_scores, q, b.Part(b.d_qkv, kK), scale));
    RETURN_IF_ERROR(chunk.SumOverQueries(b.probabilities, d_y, b.Part(b.d_qkv, kV), 1));
  }
  LaunchJoinHeads(context.queue, b.shape, b.d_qkv, op.d_qkv);
  return absl::OkStatus();
}

}  // namespace lockstep::cuda
