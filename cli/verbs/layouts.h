// The ways to spread a job over some devices.
#pragma once

#include <limits>
#include <vector>

#include "worker/inventory.h"

namespace lockstep {

struct Layout {
  v1::ParallelSpec parallel;
  int micro = 0;
  int64_t memory_bytes = 0;         // Of the fullest rank.
  int64_t communication_bytes = 0;  // What the busiest rank sends in a step, over rings.
  double idle = 0;                  // The share of a step that a pipeline's stages spend waiting.
};

// Every valid one, with the least communication first. Each has the largest micro-batch that fits
// `memory_bytes`, if any does, and recomputes only if it has to.
std::vector<Layout> LayoutsFor(v1::ResolvedJob job, int devices, Hardware hardware,
                               int64_t memory_bytes);

inline constexpr int64_t kAnyMemory = std::numeric_limits<int64_t>::max();

// Settles `batch.micro: auto` as workers would. Where they would fill a GPU of no given size, it
// takes that to be an 80 GB card.
void ChooseMicroBatch(v1::ResolvedJob& job, Hardware hardware, int64_t memory_bytes);

}  // namespace lockstep
