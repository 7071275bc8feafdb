// Which batch a step trains on. Batch n has the samples from (n - 1) * batch.global on, and step n
// takes batch n until the run passes over some.
#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

#include "proto/job.pb.h"

namespace lockstep {

// No range ends later. With every step after it, a sample's number still fits in 63 bits.
inline constexpr int64_t kLastBatch = int64_t{1} << 31;

// Votes and `lockstep explain` cover no more of a batch's samples than the first so many.
inline constexpr int kMostSamplesExplained = 4096;

using BatchRanges = google::protobuf::RepeatedPtrField<v1::BatchRange>;

// Returns the `count`th batch after `batch` that lies in none of the ranges, which may overlap.
inline int64_t BatchAfter(int64_t batch, int64_t count, const BatchRanges& skipped,
                          const BatchRanges& passed_over) {
  std::vector<std::pair<int64_t, int64_t>> ahead;
  for (const BatchRanges* ranges : {&skipped, &passed_over}) {
    for (const v1::BatchRange& range : *ranges) {
      if (range.last() > batch) ahead.emplace_back(range.first(), range.last());
    }
  }
  std::ranges::sort(ahead);
  for (const auto& [first, last] : ahead) {
    const int64_t free = std::max<int64_t>(first - batch - 1, 0);
    if (count <= free) break;
    count -= free;
    batch = std::max(batch, last);
  }
  return batch + count;
}

}  // namespace lockstep
