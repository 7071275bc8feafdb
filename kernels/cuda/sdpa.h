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

// Loads cuDNN, the first time, and returns its version, as 91900 for 9.19.0. Returns an
// UnsupportedError if it is missing or too old.
absl::StatusOr<int> CudnnVersion();

struct SdpaGraph {
  AttentionShape shape;  // The shape of the slice that one call takes.
  // The elements from one token to the next. d_qkv has the stride of qkv, and d_y that of y.
  int64_t qkv_stride = 0, y_stride = 0;
  int64_t statistics_alignment = 16;  // In bytes. Every other tensor has 16.
  bool backward = false;
  bool deterministic = true;

  auto operator<=>(const SdpaGraph&) const = default;
};

// The addresses for one call. Each points at the slice's first head.
struct SdpaTensors {
  void *q, *k, *v, *y;
  void* statistics;                         // fp32 [batch, heads, length]
  void *d_q, *d_k, *d_v, *d_y;              // For the backward pass.
  void *lengths, *qkv_offsets, *y_offsets;  // For packed documents.
};

class Sdpa {
 public:
  // Returns a plan for the calling thread's GPU, which is number `gpu`, or an UnsupportedError if
  // cuDNN has none. Building a plan compiles a kernel, which takes seconds, so plans are kept for
  // the life of the process and survive a recovery. It is not thread-safe.
  static absl::StatusOr<const Sdpa*> ForGpu(const SdpaGraph& graph, int gpu, int architecture);

  // Builds a plan for a card that `properties` describes in cuDNN's JSON. Such a plan cannot be
  // run, but lets tests ask the real cuDNN without a GPU.
  static absl::StatusOr<std::unique_ptr<Sdpa>> ForDescribedCard(const SdpaGraph& graph,
                                                                const std::string& properties,
                                                                int architecture);

  virtual ~Sdpa() = default;

  virtual int64_t workspace_bytes() const = 0;
  // Queues the call. Returns an UnsupportedError if cuDNN refuses to run its own plan.
  virtual absl::Status Run(CUstream_st* stream, const SdpaTensors& tensors,
                           void* workspace) const = 0;
};

}  // namespace lockstep::cuda
