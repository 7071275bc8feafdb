// How fused attention is cut into calls of cuDNN, and the workspace that those need. It needs none
// of CUDA, so that a memory plan can be made anywhere.
//
// To repeat its bits, cuDNN's backward pass stores the gradient of every score, except on sm_10x.
// That is quadratic in the length, so each call takes only a slice of the sequences and heads.
#pragma once

#include <compare>
#include <cstdint>
#include <string>

#include "kernels/cuda/workspace.h"

namespace lockstep::cuda {

// Everything about an op::Attention except its addresses. cuDNN's plans are built for one of these.
struct AttentionShape {
  static AttentionShape Of(const Workload& workload);
  static AttentionShape Of(const op::Attention& op);

  DType dtype = DType::kBF16;
  bool packed = false;
  int64_t batch = 0;   // The number of sequences, or of packed documents.
  int64_t length = 0;  // The tokens in a sequence, or in the longest document.
  int64_t heads = 0, kv_heads = 0, head_width = 0;
  float scale = 0;
  int64_t window = 0;  // 0 if it would hide nothing.

  int64_t group() const { return heads / kv_heads; }
  auto operator<=>(const AttentionShape&) const = default;
};

struct FusedOptions {
  bool deterministic = true;
  int architecture = 90;  // 90 stands for sm_90.
};

// The part of the batch that one call of cuDNN takes: either all heads of some sequences, or some
// heads of one sequence. Packed documents count as sequences.
struct Slice {
  int64_t batch = 0;
  int64_t kv_heads = 0;
};

struct FusedLayout {
  // A slice is the largest whose workspace fits in kSliceBytes. The smallest is one KV head of one
  // sequence, and if even that needs more than kMostBytes, attention is not fused.
  static constexpr int64_t kSliceBytes = int64_t{1280} << 20;
  static constexpr int64_t kMostBytes = int64_t{16} << 30;

  static FusedLayout For(const Workload& workload, FusedOptions options);

  // Returns a reason why this attention cannot be fused that is known without asking cuDNN, or an
  // empty string.
  std::string Obstacle() const;

  // Returns how much workspace is set aside for cuDNN's own use. A plan that asks for more is
  // refused.
  int64_t CudnnBytes() const;

  AttentionShape shape;
  FusedOptions options;
  Slice slice;
};

// The scratch of both passes. All but `cudnn` are for packed documents, and are as in
// DocumentSlice.
struct FusedBuffers {
  FusedBuffers(const FusedLayout& layout, Carver& scratch);

  Tensor cudnn;
  Tensor statistics, lengths, qkv_offsets, y_offsets;
};

// Returns the size of a stream's workspace, with fused attention in place of chunked.
int64_t WorkspaceBytes(const Workload& workload, const FusedLayout& layout);

}  // namespace lockstep::cuda
