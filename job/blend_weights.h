// A blend's weights over the course of a run.
#pragma once

#include <algorithm>
#include <cstdint>

#include "proto/job.pb.h"

namespace lockstep {

// A source's share of the samples is a multiple of one in so many.
inline constexpr int64_t kBlendPeriod = 1 << 16;
inline constexpr int kMostSources = 1024;

// Makes `data.weights` hold from `batch` on. The batches before it keep the weights that they had.
inline void ReweighFrom(int64_t batch, v1::ResolvedJob& job) {
  const auto& weights = job.spec().data().weights();
  auto& history = *job.mutable_blend();
  while (!history.empty() && history.rbegin()->first_batch() >= batch) history.RemoveLast();
  if (weights.empty() ||
      (!history.empty() && std::ranges::equal(history.rbegin()->weights(), weights)))
    return;
  v1::BlendWeights& next = *history.Add();
  next.set_first_batch(history.size() == 1 ? 1 : batch);
  *next.mutable_weights() = weights;
}

}  // namespace lockstep
