// Cuts the segments of op::Scan and op::Update into chunks of a bounded size, for all back ends.
#pragma once

#include <algorithm>
#include <cstddef>
#include <span>

#include "kernels/ops.h"

namespace lockstep {

// The bound lets a chunk fit in a CUDA kernel's arguments, and keeps the size of the scan's
// workspace independent of the number of segments.
inline constexpr int kSegmentsPerChunk = 16;

// Calls visit(chunk, index of its first segment) for each chunk in order. No result depends on
// where the cuts fall, since each segment is summed or updated on its own.
template <typename Visit>
void ForEachChunk(std::span<const op::Segment> segments, Visit visit) {
  for (size_t first = 0; first < segments.size(); first += kSegmentsPerChunk)
    visit(segments.subspan(first, std::min<size_t>(kSegmentsPerChunk, segments.size() - first)),
          first);
}

}  // namespace lockstep
