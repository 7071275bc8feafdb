// The CPU back end.
#pragma once

#include <memory>

#include "kernels/device.h"

namespace lockstep::cpu {

// Its streams run each op at once, on the calling thread and `threads` - 1 others. All its memory
// is host memory, of which it may take one part in `sharers`.
std::unique_ptr<Device> NewDevice(int threads, int sharers = 1);

// The cores that this process may use: its affinity mask, capped by its cgroup's CPU quota.
int UsableCores();

}  // namespace lockstep::cpu
