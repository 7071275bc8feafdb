#include "base/exit_code.h"

#include "base/log.h"

namespace lockstep {

int ExitCodeOf(const absl::Status& status) {
  if (status.ok()) return kExitDone;
  return absl::IsInvalidArgument(status) ? kExitBadInput : kExitFailure;
}

int Conclude(const absl::StatusOr<int>& exit_code) {
  if (exit_code.ok()) return *exit_code;
  Log(exit_code.status().message());
  return ExitCodeOf(exit_code.status());
}

}  // namespace lockstep
