// The scratch that the CPU ops need. It links nothing, so that a plan can be made without them.
#pragma once

#include <algorithm>

#include "kernels/cpu/gemm.h"
#include "kernels/device.h"

namespace lockstep::cpu {

inline constexpr int64_t kAttentionChunk = 64;

// These two are for one thread, in floats. Attention's backward pass needs most: q, k, v, d_y and
// three gradients, and two chunks of scores.
constexpr int64_t AttentionScratch(int64_t length, int64_t head_width) {
  return 7 * length * PaddedStride(head_width) + 2 * kAttentionChunk * PaddedStride(length);
}

// One double for each task.
constexpr int64_t ScanScratch(int64_t elements) {
  return 2 * (elements / Team::kElementsPerTask + op::kMaxSegments);
}

inline int64_t WorkspaceBytes(const Workload& workload, int threads) {
  return Team::WorkspaceBytes(threads,
                              std::max({workload.sequences > 0 ? TiledProduct::kScratch : 0,
                                        AttentionScratch(workload.length, workload.head_width),
                                        ScanScratch(workload.largest_scan)}));
}

}  // namespace lockstep::cpu
