// Where a rank stands among the others.
#pragma once

#include <algorithm>
#include <cstdint>

#include "proto/job.pb.h"

namespace lockstep {

// A place along one kind of parallelism.
struct Axis {
  int index = 0;
  int size = 1;
};

// Ranks count tensor-parallel fastest, so that the chattiest groups share a host.
struct Position {
  Axis tensor;
  Axis data;

  static Position OfRank(int rank, const v1::ParallelSpec& parallel) {
    return {.tensor = {rank % parallel.tensor(), parallel.tensor()},
            .data = {rank / parallel.tensor() % parallel.data(), parallel.data()}};
  }
};

inline int WorldSize(const v1::ParallelSpec& parallel) {
  return parallel.tensor() * parallel.data() * parallel.pipeline();
}

struct Range {
  int64_t first = 0;
  int64_t count = 0;
};

inline Range Overlap(Range a, Range b) {
  const int64_t first = std::max(a.first, b.first);
  return {first, std::max<int64_t>(0, std::min(a.first + a.count, b.first + b.count) - first)};
}

// This rank's share of `total` items. Shares differ by one at most, and the larger come first.
inline Range ShareOf(int64_t total, Axis axis) {
  const int64_t least = total / axis.size;
  const int64_t extra = total % axis.size;
  return {axis.index * least + std::min<int64_t>(axis.index, extra),
          least + (axis.index < extra ? 1 : 0)};
}

}  // namespace lockstep
