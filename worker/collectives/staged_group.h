// Collectives on device memory that copy it to the host and back.
#pragma once

#include <memory>

#include "absl/status/statusor.h"
#include "worker/collectives/group.h"

namespace lockstep {

// Returns a group for ranks that share a GPU, which NCCL does not allow. `host` must work on host
// memory, and wait for the stream before it touches that memory. Each operation therefore stalls
// the device, so this serves to try a layout and is not fast. `device` must outlive the group.
absl::StatusOr<std::unique_ptr<Group>> StageThroughHost(std::unique_ptr<Group> host,
                                                        Device& device);

}  // namespace lockstep
