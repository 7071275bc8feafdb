// What an external workload refuses. Its program has the model, the data and the checkpoints.
#pragma once

#include <string_view>

#include "base/error.h"
#include "job/job_spec.h"
#include "proto/operator.pb.h"

namespace lockstep {

// `what` is a command or a flag, such as "`lockstep export`".
inline absl::Status NotForExternal(std::string_view what, std::string_view remedy) {
  return BadInput(what,
                  " does not apply to workload: external, where the training program has the "
                  "weights, the data and the checkpoints. ",
                  remedy);
}

// Returns OK for the commands that only hold a run or let it go on.
inline absl::Status RefuseExternalCommand(v1::CommandRequest::Kind kind) {
  switch (kind) {
    case v1::CommandRequest::KIND_PAUSE:
    case v1::CommandRequest::KIND_RESUME:
      return absl::OkStatus();
    case v1::CommandRequest::KIND_CHECKPOINT:
      return NotForExternal("`lockstep checkpoint`", "Have the program save one.");
    case v1::CommandRequest::KIND_STOP:
      return NotForExternal("`lockstep stop`", "Stop the program, or use `lockstep pause`.");
    case v1::CommandRequest::KIND_ROLLBACK:
      return NotForExternal(
          "`lockstep rollback`",
          "Start the program from an earlier checkpoint, and the record follows.");
    default:
      return BadInput("the coordinator does not know command ", static_cast<int>(kind), ".");
  }
}

}  // namespace lockstep
