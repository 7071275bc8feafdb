// One call of cuDNN's scaled dot-product attention. This header needs none of cuDNN's.
#pragma once

#include <compare>
#include <cstdint>
#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "kernels/cuda/fused_layout.h"

struct CUstream_st;

namespace lockstep::cuda {

// Loads cuDNN, the first time, and returns its version, as 91900 for 9.19.0. Fails with
// UNIMPLEMENTED if it is missing or too old.
absl::StatusOr<int> CudnnVersion();

struct SdpaGraph {
  AttentionShape shape;  // Of the slice that one call takes.
  // In elements, from one token to the next. The first also serves d_qkv, and the second d_y.
  int64_t qkv_stride = 0, y_stride = 0;
  int64_t statistics_alignment = 16;  // In bytes. Every other tensor has 16.
  bool backward = false;
  bool deterministic = true;

  auto operator<=>(const SdpaGraph&) const = default;
};

// Each points at the slice's first head.
struct SdpaTensors {
  void *q, *k, *v, *y;
  void* statistics;                         // fp32 [batch, heads, length]
  void *d_q, *d_k, *d_v, *d_y;              // For the backward pass.
  void *lengths, *qkv_offsets, *y_offsets;  // For packed documents.
};

class Sdpa {
 public:
  // Building compiles a kernel, which takes seconds. So a plan for the calling thread's GPU, which
  // is number `gpu`, is kept for the life of the process, and later generations find it.
  // Both fail with UNIMPLEMENTED if cuDNN has no plan.
  static absl::StatusOr<const Sdpa*> ForGpu(const SdpaGraph& graph, int gpu, int architecture);

  // For a card that is only described, in cuDNN's JSON. Such a plan cannot be run.
  static absl::StatusOr<std::unique_ptr<Sdpa>> ForDescribedCard(const SdpaGraph& graph,
                                                                const std::string& properties,
                                                                int architecture);

  virtual ~Sdpa() = default;

  virtual int64_t workspace_bytes() const = 0;
  // Fails with UNIMPLEMENTED if cuDNN will not run it after all.
  virtual absl::Status Run(CUstream_st* stream, const SdpaTensors& tensors,
                           void* workspace) const = 0;
};

}  // namespace lockstep::cuda
