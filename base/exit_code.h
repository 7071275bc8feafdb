// The exit codes of every Lockstep program, and how an error picks one.
#pragma once

#include "absl/status/statusor.h"

namespace lockstep {

inline constexpr int kExitDone = 0;
inline constexpr int kExitFailure = 1;   // A restart may cure it.
inline constexpr int kExitBadInput = 2;  // Bad usage, job, model or data, or a damaged file.
inline constexpr int kExitDiverged = 3;

// Picks the exit code by the class of the error (base/error.h), and never by its status code.
int ExitCodeOf(const absl::Status& status);

// Logs the error, if there is one, and returns the exit code.
int Conclude(const absl::StatusOr<int>& exit_code);

// Flushes the output and ends the process, without exit handlers or static destructors. Those would
// free what other threads still use: gRPC's own, which it does not join, and any that was left in a
// hung call. A program that may have such threads ends main() with this.
[[noreturn]] void ExitWithoutTeardown(int exit_code);

// Adds lines of usage to an error, which Conclude() prints after its one line.
absl::Status WithUsage(absl::Status error, std::string_view usage);

}  // namespace lockstep
