// What the ranks of a generation settle between them, before any connects to another.
//
// Each tells rank 0 what it has, and rank 0 works out the answer for everyone. That keeps the
// lookups linear in the ranks.
#pragma once

#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "kernels/cuda/device.h"
#include "proto/consensus.pb.h"
#include "proto/control.pb.h"
#include "worker/collectives/group.h"

namespace lockstep {

// What a rank could train on: some GPUs, or with none, its share of the CPU.
struct Offer {
  std::vector<cuda::Card> cards;
  int cpu_threads = 0;
  int64_t cpu_memory_bytes = 0;
};

struct Consensus {
  // Some ranks share a GPU. Then none uses NCCL, so that all issue the same kind of collective.
  bool staged = false;
  int micro = 0;  // With chunked attention.
  v1::GpuPlan gpus;
};

// The micro-batch that ranks on GPUs start from, before they lower it to fit.
int WantedMicroOnGpus(const v1::Assignment& assignment);

absl::StatusOr<Consensus> Agree(const v1::Assignment& assignment, const Offer& offer,
                                Rendezvous& rendezvous);

// For a run that has yet to choose its micro-batch: chooses it again, for what other processes have
// left free. A rank can tell that only once it has opened its GPU.
absl::StatusOr<Consensus> FitFreeMemory(const v1::Assignment& assignment, Consensus consensus,
                                        const cuda::Gpu& gpu, Rendezvous& rendezvous);

// Each rank says why it cannot take each fast path, and all get the first reason for each.
absl::StatusOr<v1::Obstacles> FirstObstacles(const v1::Assignment& assignment,
                                             const v1::Obstacles& own, Rendezvous& rendezvous);

}  // namespace lockstep
