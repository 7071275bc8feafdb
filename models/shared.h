// What a rank's units share, and how each kind is made.
#pragma once

#include <memory>

#include "models/unit.h"

namespace lockstep {

// This rank's sizes, and scratch that lives only within one call.
struct Shared {
  v1::ModelConfig config;
  DType dtype;
  int64_t tokens;  // In a micro-batch.
  int64_t length;
  int64_t width;
  int64_t heads, kv_heads;
  int64_t attention_width, qkv_width;
  int64_t mlp_width;
  op::VocabularyRange vocabulary;
  float epsilon;
  bool head_shares_table;  // The head is on this stage, and is tied to the embedding.

  Tensor d_normed;  // [tokens, width]
  Tensor d_narrow;  // The gradient of attention's output, or of SwiGLU's.
  Tensor d_wide;    // The gradient of qkv, or of the MLP's first layer.
  Tensor logits;
  Tensor logit_statistics;
  Tensor angles, host_angles;  // Of rotary positions.

  TensorShape Activation(int64_t cols) const { return {dtype, tokens, cols}; }
  TensorShape Statistics(int64_t cols) const { return {DType::kF32, tokens, cols}; }

  // Adds `residual` to `input` in place, and normalises the sum into `y`.
  op::ResidualNorm Norm(Residual residual, Tensor input, Tensor gain, Tensor shift, Tensor y,
                        Tensor statistics) const {
    op::ResidualNorm norm = residual.AddedTo(input);
    norm.gain = gain;
    norm.shift = shift;
    norm.epsilon = epsilon;
    norm.y = y;
    norm.statistics = statistics;
    return norm;
  }
};

// `shared` must outlive the unit.
std::unique_ptr<Unit> MakeEmbedding(const Shared& shared);
std::unique_ptr<Unit> MakeGpt2Block(const Shared& shared);
std::unique_ptr<Unit> MakeLlamaBlock(const Shared& shared);
std::unique_ptr<Unit> MakeHead(const Shared& shared);

}  // namespace lockstep
