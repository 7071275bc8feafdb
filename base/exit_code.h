// The exit codes of every Lockstep program, and how an error picks one.
#pragma once

#include "absl/status/status.h"
#include "absl/strings/str_cat.h"

namespace lockstep {

inline constexpr int kExitDone = 0;
inline constexpr int kExitFailure = 1;   // A restart may cure it.
inline constexpr int kExitBadInput = 2;  // Bad usage, job, model or data.
inline constexpr int kExitDiverged = 3;

// An error that only the user can cure. The text names the place, the cause and the remedy.
template <typename... Parts>
absl::Status BadInput(const Parts&... parts) {
  return absl::InvalidArgumentError(absl::StrCat(parts...));
}

inline int ExitCodeOf(const absl::Status& status) {
  if (status.ok()) return kExitDone;
  return absl::IsInvalidArgument(status) ? kExitBadInput : kExitFailure;
}

}  // namespace lockstep
