// Attention as calls of cuDNN, which read and write the joined qkv where it lies.
#pragma once

#include "absl/status/statusor.h"
#include "kernels/cuda/fused_layout.h"
#include "kernels/cuda/sdpa.h"

namespace lockstep::cuda {

struct Context;

// Returns the graph that every call of one pass runs.
SdpaGraph GraphOf(const FusedLayout& layout, bool backward);

class FusedAttention {
 public:
  // Builds both passes for the calling thread's GPU, which is number `gpu`. Returns an
  // UnsupportedError with the reason if attention of this shape cannot be fused.
  static absl::StatusOr<FusedAttention> Plan(const FusedLayout& layout, int gpu);

  const FusedLayout& layout() const { return layout_; }

  // The op must be of the layout's shape.
  absl::Status Run(const op::Attention& op, Context& context) const;
  absl::Status Run(const op::AttentionBackward& op, Context& context) const;

 private:
  // Runs either pass, slice by slice. An op with no d_y stands for the forward pass.
  absl::Status RunSlices(const op::AttentionBackward& op, Context& context) const;

  FusedLayout layout_;
  const Sdpa* forward_ = nullptr;
  const Sdpa* backward_ = nullptr;
};

}  // namespace lockstep::cuda
