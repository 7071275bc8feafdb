// What a job needs of a rank's memory, from the same plan that allocates it.
#pragma once

#include <optional>

#include "kernels/cuda/fused_layout.h"
#include "proto/job.pb.h"
#include "worker/state/memory_plan.h"

namespace lockstep {

struct Hardware {
  bool gpu = false;
  int threads = 1;  // Of a CPU worker.
  // Set if a GPU fuses attention wherever the shape allows.
  std::optional<cuda::FusedOptions> fused;

  // On the CPU, host buffers come out of the same memory.
  int64_t Needs(const Inventory& inventory) const {
    return gpu ? inventory.on_device() : inventory.total();
  }
};

struct RankInventory {
  int rank = 0;
  Inventory bytes;
};

// Returns the rank that needs the most memory, with its device's workspace included.
RankInventory FullestRank(const v1::ResolvedJob& job, Hardware hardware);

// If `batch.micro` is auto, lowers it until every rank fits in `memory_bytes`, or to 1.
void FitMicroBatch(v1::ResolvedJob& job, Hardware hardware, int64_t memory_bytes);

}  // namespace lockstep
