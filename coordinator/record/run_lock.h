// The lock that whoever writes a run's record must hold.
#pragma once

#include <optional>

#include "absl/status/statusor.h"
#include "coordinator/record/run_folder.h"
#include "storage/file.h"

namespace lockstep {

// A command holds the lock for a moment, and a coordinator that starts just then must not take it
// for another coordinator. So all pass a gate first, which the command keeps shut until it is done.
struct RunLock {
  Descriptor gate;
  Descriptor lock;  // Closing it releases the folder, so it never outlives the process.
};

// Returns nothing if a coordinator has the lock. A coordinator closes `gate` at once. The folder
// must exist.
absl::StatusOr<std::optional<RunLock>> TryToLock(const RunFolder& folder);

}  // namespace lockstep
