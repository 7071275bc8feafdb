// What the ranks of a generation settle between them, before any connects to another: which GPU
// each takes, the micro-batch, and which fast paths to use.
//
// Each rank tells rank 0 what it has, and rank 0 works out the answer for everyone. That keeps the
// lookups linear in the ranks. Every rank must call these functions in the same order.
#pragma once

#include <vector>

#include "absl/status/statusor.h"
#include "kernels/cuda/device.h"
#include "proto/control.pb.h"
#include "proto/device_agreement.pb.h"
#include "worker/collectives/group.h"

namespace lockstep {

// What a rank could train on: some GPUs, or with none, its share of the CPU.
struct Offer {
  std::vector<cuda::Card> cards;
  int cpu_threads = 0;
  int64_t cpu_memory_bytes = 0;
};

// The micro-batch that ranks on GPUs start from, before they lower it to fit.
int WantedMicroOnGpus(const v1::Assignment& assignment);

// Returns the job as this generation's ranks run it. `micro` is the one that they have agreed on,
// which is always for all of the job's replicas, so that it stays the same through a resize.
v1::ResolvedJob JobOfRanks(const v1::Assignment& assignment, int micro);

absl::StatusOr<v1::DevicePlan> Agree(const v1::Assignment& assignment, const Offer& offer,
                                     Rendezvous& rendezvous);

// If the run has yet to fix its micro-batch, chooses it again for the memory that other processes
// have left free. A rank can measure that only once it has opened its GPU.
absl::StatusOr<v1::DevicePlan> FitFreeMemory(const v1::Assignment& assignment, v1::DevicePlan plan,
                                             const cuda::Gpu& gpu, Rendezvous& rendezvous);

// Each rank says why it cannot take each fast path, and all get the first reason for each.
absl::StatusOr<v1::Obstacles> FirstObstacles(const v1::Assignment& assignment,
                                             const v1::Obstacles& own, Rendezvous& rendezvous);

}  // namespace lockstep
