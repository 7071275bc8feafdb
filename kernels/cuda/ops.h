// Each op of kernels/ops.h, as launches and products on one CUDA stream.
#pragma once

#include <cstdint>
#include <map>

#include "absl/status/status.h"
#include "kernels/cuda/device.h"
#include "kernels/cuda/fused_attention.h"
#include "kernels/cuda/gemm.h"
#include "kernels/cuda/kernels.h"
#include "kernels/device.h"

namespace lockstep::cuda {

// The optional fast paths that a device has been told to use.
struct FastPaths {
  std::map<AttentionShape, FusedAttention> attention;
  GeluEpilogues gelu = GeluEpilogues::kNever;
  bool first_arithmetic = false;  // See Gpu::UseFirstArithmetic.
};

// What the ops of one stream share.
struct Context {
  const FastPaths& fast_paths;  // The device owns it.
  Queue queue;
  std::unique_ptr<Gemm> gemm;  // Null on a stream with no workspace.
  Tensor scratch;              // The workspace, less cuBLASLt's part.

  // Fails unless the scratch holds all that was carved from it.
  absl::Status Require(const Carver& carved) const;
};

// Queues one op. The error of a failed launch is not returned, but left in context.queue.
absl::Status Run(const Op& op, Context& context);

absl::Status RunChunkedAttention(const op::Attention& op, Context& context);
absl::Status RunChunkedAttention(const op::AttentionBackward& op, Context& context);

}  // namespace lockstep::cuda
