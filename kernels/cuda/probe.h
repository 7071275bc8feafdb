// Probes check the fast paths of NVIDIA's libraries on the user's own card. Each runs a small
// problem on the fast path and on the plain path, and turns the fast path on only if they agree.
//
// Both functions return an UnsupportedError with the reason if the GPU is to stay on the plain
// path. Any other error is a fault of the GPU.
#pragma once

#include "absl/status/status.h"
#include "kernels/cuda/device.h"

namespace lockstep::cuda {

// On success, attention of the workload's shapes is fused, and that of any other shape is chunked.
absl::Status ProbeAndFuseAttention(Gpu& gpu, const Workload& workload, bool deterministic);

absl::Status ProbeAndUseGeluEpilogues(Gpu& gpu, DType dtype);

}  // namespace lockstep::cuda
