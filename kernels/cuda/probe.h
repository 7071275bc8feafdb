// The fast paths that live in NVIDIA's libraries prove themselves on the user's own card: each runs
// a small problem beside the plain path, and is used only if they agree.
//
// Both functions fail with UNIMPLEMENTED, and the reason, if the GPU is to stay on the plain path.
// Any other error is a fault of the GPU.
#pragma once

#include "absl/status/status.h"
#include "kernels/cuda/device.h"

namespace lockstep::cuda {

// Fuses the workload's attention, and no other.
absl::Status ProbeAndFuseAttention(Gpu& gpu, const Workload& workload, bool deterministic);

absl::Status ProbeAndUseGeluEpilogues(Gpu& gpu, DType dtype);

}  // namespace lockstep::cuda
