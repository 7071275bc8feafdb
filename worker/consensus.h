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

// Each rank says why it cannot fuse attention, or nothing if it can. All get the first reason.
absl::StatusOr<std::string> FirstObstacle(const v1::Assignment& assignment, const std::string& own,
                                          Rendezvous& rendezvous);

}  // namespace lockstep
