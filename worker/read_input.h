// How a worker reads the job's data and model files.
#pragma once

#include "base/retry.h"

namespace lockstep {

// Calls `read` until it succeeds or `patience` is over. The coordinator has read these files, so an
// error that would be the job's is this host's, and may pass: a mount that has fallen away looks
// just like a wrong path.
template <typename Read>
auto ReadInput(absl::Duration patience, Read read) -> decltype(read()) {
  auto result = Retry(patience, read, [](const absl::Status&) { return true; });
  if (StatusOf(result).ok() || IsPassing(StatusOf(result))) return result;
  return LastingFault(StatusOf(result).message());
}

}  // namespace lockstep
