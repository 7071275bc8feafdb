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

// As 22903 for 2.29.3, and 0 in a build without CUDA.
int NcclVersion();

// One rank's communicators. They fail together: NCCL can hang if only some are aborted.
class Nccl {
 public:
  // `timeout` is for connecting, and for NCCL to accept each operation.
  static std::shared_ptr<Nccl> Start(cuda::Gpu& gpu, absl::Duration timeout);
  virtual ~Nccl() = default;

  // No two members may share a GPU. 16-bit sums are rounded at each hop of the ring.
  virtual absl::StatusOr<std::unique_ptr<Group>> Connect(const std::string& name, Axis axis,
                                                         Rendezvous& rendezvous) = 0;
};

}  // namespace lockstep
