// The failures of a back end that callers recover from. Each has a class, as base/error.h defines
// them, and a predicate, so that no caller needs to know its status code.
#pragma once

#include <string_view>

#include "absl/status/status.h"

namespace lockstep {

// An allocation failed. Its class is the host's. A caller that knows that no host of this kind
// could hold the job reports it as the job's.
absl::Status OutOfMemoryError(std::string_view message);
bool IsOutOfMemory(const absl::Status& status);

// This host has no GPU that Lockstep can use, so `device: auto` takes the CPU. Its class is the
// host's.
absl::Status NoGpuError(std::string_view message);
bool IsNoGpu(const absl::Status& status);

// This host's card or libraries cannot do what was asked, such as fused attention. Nothing is
// broken, and the caller may take a plainer path. Its class is the host's.
absl::Status UnsupportedError(std::string_view message);
bool IsUnsupported(const absl::Status& status);

// A stream did not finish by its deadline, most often because a peer has stopped. Its class is
// passing.
absl::Status StreamTimeoutError(std::string_view message);
bool IsStreamTimeout(const absl::Status& status);

}  // namespace lockstep
