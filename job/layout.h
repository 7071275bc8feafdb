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

// Ranks count tensor-parallel fastest, so that the chattiest groups share a host. Then come the
// replicas, and then the pipeline's stages.
struct Position {
  Axis tensor;
  Axis data;
  Axis pipeline;
  int zero = 0;  // The ZeRO stage. With one replica there is nothing to shard, and it is 0.

  static Position OfRank(int rank, const v1::ParallelSpec& parallel) {
    return {.tensor = {rank % parallel.tensor(), parallel.tensor()},
            .data = {rank / parallel.tensor() % parallel.data(), parallel.data()},
            .pipeline = {rank / parallel.tensor() / parallel.data(), parallel.pipeline()},
            .zero = parallel.data() > 1 ? parallel.zero() : 0};
  }

  bool first_stage() const { return pipeline.index == 0; }
  bool last_stage() const { return pipeline.index == pipeline.size - 1; }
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
