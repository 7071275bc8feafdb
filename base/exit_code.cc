#include "base/exit_code.h"

#include "base/error.h"
#include "base/log.h"

namespace lockstep {

int ExitCodeOf(const absl::Status& status) {
  if (status.ok()) return kExitDone;
  switch (ClassOf(status)) {
    case ErrorClass::kJob:
    case ErrorClass::kCorruption:  // No copy was left to fall back on, so a restart cannot help.
      return kExitBadInput;
    case ErrorClass::kPassing:
    case ErrorClass::kHost:
    case ErrorClass::kUnclassified:
      break;
  }
  return kExitFailure;
}

int Conclude(const absl::StatusOr<int>& exit_code) {
  if (exit_code.ok()) return *exit_code;
  Log(exit_code.status().message());
  return ExitCodeOf(exit_code.status());
}

}  // namespace lockstep
