// The launchers of our own kernels. Each queues its work, and waits for nothing.
#pragma once

#include <cstdint>

#include "kernels/cuda/product.h"
#include "kernels/cuda/queue.h"
#include "kernels/cuda/workspace.h"
#include "kernels/ops.h"

namespace lockstep::cuda {

// The ops that need no workspace.
void Launch(Queue& queue, const op::SwiGlu& op);
void Launch(Queue& queue, const op::SwiGluBackward& op);
void Launch(Queue& queue, const op::Rotate& op);
void Launch(Queue& queue, const op::ResidualNorm& op);
void Launch(Queue& queue, const op::HeadNorm& op);
void Launch(Queue& queue, const op::Embedding& op);
void Launch(Queue& queue, const op::EmbeddingBackward& op);
void Launch(Queue& queue, const op::LogitStatistics& op);
void Launch(Queue& queue, const op::CrossEntropy& op);
void Launch(Queue& queue, const op::Cast& op);
void Launch(Queue& queue, const op::Add& op);
void Launch(Queue& queue, const op::Scale& op);
void Launch(Queue& queue, const op::Fill& op);

// y = round(y + bias), and activated = round(gelu(y)). Either may be absent.
void LaunchBiasGelu(Queue& queue, Tensor y, Tensor bias, Tensor activated);

// The ops that sum in two stages. `partials` holds the first stage's sums, and comes from the op's
// Take...Partials function in workspace.h.
void LaunchAddColumnSums(Queue& queue, Tensor values, op::Write write, Tensor sums,
                         Tensor partials);
void Launch(Queue& queue, const op::GeluBackward& op, Tensor partials);
inline constexpr int64_t kWidestOnePassNorm = 4096;
void LaunchInOnePass(Queue& queue, const op::NormBackward& op, Tensor partials);
void LaunchInTwoPasses(Queue& queue, const op::NormBackward& op, Tensor partials);
void Launch(Queue& queue, const op::HeadNormBackward& op, Tensor partials);
void Launch(Queue& queue, const op::Scan& op, Tensor partials);
void Launch(Queue& queue, const op::Update& op, Tensor partials);  // As many as for op::Scan.
void Launch(Queue& queue, const op::Measure& op, Tensor partials);

// These two convert between layouts, since attention's batched GEMMs need each head's matrix in one
// piece. `joined` is attention's qkv or y, and `apart` is [3 or 1 * sequences * heads * length, at
// least head_width]. There a KV head is repeated for each head that shares it, and joining adds
// those up.
void LaunchSplitHeads(Queue& queue, Heads shape, Tensor joined, Tensor apart);
// `apart` may be fp32.
void LaunchJoinHeads(Queue& queue, Heads shape, Tensor apart, Tensor joined);

// The rows of scores that a chunk of queries has against the keys from `first_key` up to its own
// end, for each head of each sequence. Keys that a query may not see get 0.
struct ScoreChunk {
  const op::Attention& op;
  int64_t first_query, queries, first_key;
  Tensor scores;  // fp32 [sequences * heads * queries, at least the keys]
};
void LaunchSoftmax(Queue& queue, const ScoreChunk& chunk, Tensor probabilities);

// Recomputes the probabilities, and turns their fp32 gradient into that of the scores.
void LaunchSoftmaxBackward(Queue& queue, const ScoreChunk& chunk, Tensor d_probabilities,
                           Tensor probabilities, Tensor d_scores);

// The documents and heads that one call of cuDNN takes. Documents past the op's last one are empty.
struct DocumentSlice {
  const op::Attention& op;
  int64_t first_document, first_head, heads;
  Tensor statistics;  // fp32 [documents * heads, longest]: the log-sum-exps, as cuDNN has them
  Tensor lengths;     // int32 [documents]
  // Each is int64 [documents + 1], and has the element at which each document starts.
  Tensor qkv_offsets, y_offsets;
};
// Writes the lengths and offsets, and for the backward pass also the statistics.
void LaunchDescribeDocuments(Queue& queue, const DocumentSlice& slice, bool backward);
// Copies the statistics of a forward pass into the op's log_sum_exp.
void LaunchKeepStatistics(Queue& queue, const DocumentSlice& slice);

// A plain product, with no epilogue and a thread for each result. It is only fast enough where a
// side is 1, which is where cuBLASLt may have no algorithm.
void LaunchThinProduct(Queue& queue, const Product& product);

}  // namespace lockstep::cuda
