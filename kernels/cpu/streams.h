// The CPU's streams and events.
#pragma once

#include <memory>

#include "kernels/cpu/team.h"
#include "kernels/device.h"

namespace lockstep::cpu {

// Does its work as it is queued.
std::unique_ptr<Stream> NewDirectStream(Team team);

// Does its work on a thread of its own. Destruction drops what has not begun, and waits for the
// rest.
std::unique_ptr<Stream> NewThreadStream();

std::unique_ptr<StreamEvent> NewStreamEvent();

}  // namespace lockstep::cpu
