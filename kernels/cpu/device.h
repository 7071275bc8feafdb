// The CPU back end.
#pragma once

#include <memory>

#include "kernels/device.h"

namespace lockstep::cpu {

// Its streams run each op at once, on the calling thread and `threads` - 1 others. All its memory
// is host memory.
std::unique_ptr<Device> NewDevice(int threads);

// The cores that this process may use: its affinity mask, capped by its cgroup's CPU quota.
int UsableCores();

}  // namespace lockstep::cpu
