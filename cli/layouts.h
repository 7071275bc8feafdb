// The ways to spread a job over some devices.
#pragma once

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

}  // namespace lockstep
