// The exit codes of every Lockstep program, and how an error picks one.
#pragma once

#include "absl/status/statusor.h"

namespace lockstep {

inline constexpr int kExitDone = 0;
inline constexpr int kExitFailure = 1;   // A restart may cure it.
inline constexpr int kExitBadInput = 2;  // Bad usage, job, model or data.
inline constexpr int kExitDiverged = 3;

int ExitCodeOf(const absl::Status& status);

// For the last line of main(): logs the error, if there is one, and returns the exit code.
int Conclude(const absl::StatusOr<int>& exit_code);

}  // namespace lockstep
