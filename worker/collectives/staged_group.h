// Collectives on device memory, by way of the host.
#pragma once

#include <memory>

#include "absl/status/statusor.h"
#include "worker/collectives/group.h"

namespace lockstep {

// For ranks that share a GPU, which NCCL does not allow. `host` works on host memory, and waits for
// the stream before it does. So each operation stalls the device: this is for trying a layout, and
// not for speed.
absl::StatusOr<std::unique_ptr<Group>> StageThroughHost(std::unique_ptr<Group> host,
                                                        Device& device);

}  // namespace lockstep
