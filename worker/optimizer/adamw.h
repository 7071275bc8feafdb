// The update: one pass that unscales, clips, steps and casts back.
#pragma once

#include "proto/control.pb.h"
#include "worker/state/model_state.h"

namespace lockstep {

// Every input comes from the decision. The worker derives none of it.
void QueueUpdate(const v1::Decision& decision, const ModelState& state, Stream& stream);

}  // namespace lockstep
