// Attention by chunks of queries: batched products, with a softmax kernel between them. Only one
// chunk's scores exist at a time, so memory is linear in the sequence length, and each chunk meets
// only the keys from its window up to its own end.
#include <algorithm>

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

bool Slides(const op::Attention& op) { return op.window > 0 && op.window < op.length; }

struct Buffers : AttentionBuffers {
  Buffers(const op::Attention& op, Carver& scratch)
      : AttentionBuffers({op.y.rows() / op.length, op.length, op.heads, op.y.cols() / op.heads},
                         op.y.dtype(), scratch) {}

  // Returns the batch of all heads' matrices in one part of `apart` (queries, keys or values), from
  // row `first` on.
  Operand Part(const Tensor& apart, int part, int64_t first = 0) const {
    return {apart.Rows(part * shape.sequences * shape.heads * shape.length + first, 1).data(),
            apart.dtype(), apart.cols(), shape.length * apart.cols()};
  }
};

// One chunk of queries, and the three shapes of product that it takes part in. An operand called
// by_query has a row for each query, and one called by_key a row for each key.
class Chunk {
 public:
  Chunk(const op::Attention& op, const Buffers& buffers, int64_t first, Gemm& gemm)
      : op_(op),
        shape_(buffers.shape),
        first_(first),
        queries_(std::min(kChunk, shape_.length - first)),
        first_key_(Slides(op) ? std::max<int64_t>(first - op.window + 1, 0) : 0),
        keys_(first + queries_ - first_key_),
        batch_(shape_.sequences * shape_.heads),
        gemm_(gemm) {}

  Tensor Rows(const Tensor& scores) const {
    return scores.View(0, batch_ * queries_, RoundUp(keys_, kStrideMultiple));
  }
  ScoreChunk Describe(const Tensor& scores) const {
    return {op_, first_, queries_, first_key_, Rows(scores)};
  }
  int64_t first_key() const { return first_key_; }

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
  // by_key += alpha scores' by_query. Without a window the last chunk sees every key, so it goes
  // first and overwrites by_key.
  absl::Status SumOverQueries(const Tensor& scores, Operand by_query, Operand by_key,
                              float alpha) const {
    return gemm_.Run({Transposed(Batch(scores)), by_query, by_key, keys_, shape_.head_width,
                      queries_, batch_, alpha,
                      !Slides(op_) && keys_ == shape_.length ? 0.0F : 1.0F});
  }

 private:
  Operand Batch(const Tensor& scores) const {
    return {scores.data(), scores.dtype(), Rows(scores).cols(), queries_ * Rows(scores).cols()};
  }

  const op::Attention& op_;
  Heads shape_;
  int64_t first_, queries_, first_key_, keys_, batch_;
  Gemm& gemm_;
};

enum Part : uint8_t { kQ, kK, kV };

}  // namespace

absl::Status RunChunkedAttention(const op::Attention& op, Context& context) {
  Carver scratch(context.scratch.data());
  const Buffers b(op, scratch);
  RETURN_IF_ERROR(context.Require(scratch));
  const float scale = op::ScaleOrDefault(op.scale, op.head_width());
  LaunchSplitHeads(context.queue, b.shape, op.qkv, b.qkv);
  for (int64_t first = 0; first < op.length; first += kChunk) {
    const Chunk chunk(op, b, first, *context.gemm);
    const Operand k = b.Part(b.qkv, kK, chunk.first_key()),
                  v = b.Part(b.qkv, kV, chunk.first_key());
    RETURN_IF_ERROR(chunk.Score(b.Part(b.qkv, kQ, first), k, b.scores, scale));
    LaunchSoftmax(context.queue, chunk.Describe(b.scores), b.probabilities);
    RETURN_IF_ERROR(chunk.SumOverKeys(b.probabilities, v, b.Part(b.y, 0, first), 1));
  }
  LaunchJoinHeads(context.queue, b.shape, b.y, op.y);
  return absl::OkStatus();
}

absl::Status RunChunkedAttention(const op::AttentionBackward& op, Context& context) {
  Carver scratch(context.scratch.data());
  const Buffers b(op.forward, scratch);
  RETURN_IF_ERROR(context.Require(scratch));
  const float scale = op::ScaleOrDefault(op.forward.scale, b.shape.head_width);
  if (Slides(op.forward)) Launch(context.queue, op::Fill{b.d_qkv, 0});
  LaunchSplitHeads(context.queue, b.shape, op.forward.qkv, b.qkv);
  LaunchSplitHeads(context.queue, b.shape, op.d_y, b.y);
  for (int64_t first = (b.shape.length - 1) / kChunk * kChunk; first >= 0; first -= kChunk) {
    const Chunk chunk(op.forward, b, first, *context.gemm);
    const Operand k = b.Part(b.qkv, kK, chunk.first_key()),
                  v = b.Part(b.qkv, kV, chunk.first_key());
    const Operand q = b.Part(b.qkv, kQ, first);
    const Operand d_y = b.Part(b.y, 0, first);
    RETURN_IF_ERROR(chunk.Score(q, k, b.scores, scale));
    RETURN_IF_ERROR(chunk.Score(d_y, v, b.d_probabilities, 1));
    LaunchSoftmaxBackward(context.queue, chunk.Describe(b.scores), b.d_probabilities,
                          b.probabilities, b.d_scores);
    RETURN_IF_ERROR(chunk.SumOverKeys(b.d_scores, k, b.Part(b.d_qkv, kQ, first), scale));
    RETURN_IF_ERROR(
        chunk.SumOverQueries(b.d_scores, q, b.Part(b.d_qkv, kK, chunk.first_key()), scale));
    RETURN_IF_ERROR(
        chunk.SumOverQueries(b.probabilities, d_y, b.Part(b.d_qkv, kV, chunk.first_key()), 1));
  }
  LaunchJoinHeads(context.queue, b.shape, b.d_qkv, op.d_qkv);
  return absl::OkStatus();
}

}  // namespace lockstep::cuda
