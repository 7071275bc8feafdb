// The CPU back end.
#pragma once

#include <memory>

#include "kernels/device.h"

namespace lockstep::cpu {

// Returns a device whose streams run each op at once, on the calling thread and `threads` - 1
// others. `sharers` is the number of workers on this host, and the device may allocate an equal
// share of the host's memory.
std::unique_ptr<Device> NewDevice(int threads, int sharers = 1);

// Returns how many cores this process may use: its affinity mask, capped by its cgroup's CPU quota.
int UsableCores();

}  // namespace lockstep::cpu
