// The CPU's streams and events. They order work and know no kernel, so that their tests can run
// under ThreadSanitizer, which cannot follow OpenMP.
#pragma once

#include <functional>
#include <memory>

#include "absl/status/status.h"
#include "kernels/device.h"

namespace lockstep::cpu {

// Runs one op to its end, on behalf of a stream.
using OpRunner = std::function<absl::Status(const Op&)>;

// Returns a stream that does each piece of work at once, on the thread that queues it.
std::unique_ptr<Stream> NewDirectStream(OpRunner run);

// Returns a stream that does its work on a thread of its own, from which it calls `run`. It takes
// op::Copy, op::Add and host work. Its destructor waits for the work in progress, and drops the
// rest.
std::unique_ptr<Stream> NewThreadStream(OpRunner run);

// Returns an event for streams of either kind.
std::unique_ptr<StreamEvent> NewStreamEvent();

}  // namespace lockstep::cpu
