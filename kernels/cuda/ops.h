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

// The faster ways that a device has been told to take.
struct FastPaths {
  std::map<AttentionShape, FusedAttention> attention;
  GeluEpilogues gelu = GeluEpilogues::kNever;
  bool one_pass_norms = true;
};

struct Context {
  const FastPaths& fast_paths;  // The device's.
  Queue queue;
  std::unique_ptr<Gemm> gemm;  // Null on a stream with no workspace.
  Tensor scratch;              // The workspace, less cuBLASLt's part.

  // Fails unless the scratch holds all that was carved from it.
  absl::Status Require(const Carver& carved) const;
};

// A failed launch is left in the context's queue.
absl::Status Run(const Op& op, Context& context);

absl::Status RunChunkedAttention(const op::Attention& op, Context& context);
absl::Status RunChunkedAttention(const op::AttentionBackward& op, Context& context);

}  // namespace lockstep::cuda
