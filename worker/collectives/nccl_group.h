// Collectives between GPUs, over NCCL. This header needs none of NCCL's.
#pragma once

#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "kernels/cuda/device.h"
#include "worker/collectives/group.h"

namespace lockstep {

// Asks NCCL for sums and launches in a repeatable order, unless the user's environment says
// otherwise. Call it before the process has a second thread.
void SetNcclDefaults();

// Takes back what SetNcclDefaults asked for the order of sums, unless `deterministic`. Call it
// before each generation's first use of NCCL. NCCL reads some settings only once, so a process
// whose job changes its mind exits with 1, to be restarted.
void ChooseNcclAlgorithms(bool deterministic);

// As 22903 for 2.29.3, and 0 in a build without CUDA.
int NcclVersion();

// One rank's communicators. They fail together: NCCL can hang if only some are aborted.
class Nccl {
 public:
  // `timeout` is for connecting, and for NCCL to accept each operation.
  static std::shared_ptr<Nccl> Start(cuda::Gpu& gpu, absl::Duration timeout);
  virtual ~Nccl() = default;

  // No two members may share a GPU. 16-bit sums are rounded at each hop of the ring. It fails with
  // ABORTED as soon as the generation is over.
  virtual absl::StatusOr<std::unique_ptr<Group>> Connect(const std::string& name, Axis axis,
                                                         Rendezvous& rendezvous) = 0;
};

}  // namespace lockstep
