// Runs a piece of storage code again and again, with a power cut at each of its system calls.
#pragma once

#include <functional>

#include "absl/status/status.h"
#include "storage/storage.h"

namespace lockstep {

struct CrashScenario {
  // This fills the empty storage, undisturbed.
  std::function<absl::Status(Storage&)> prepare;
  // This is the code under test.
  std::function<absl::Status(Storage&)> act;
  // This makes assertions after the restart. `succeeded` says whether `act` had returned OK.
  std::function<void(Storage&, bool succeeded)> check;
};

// Cuts the power before each call that `act` makes, and after the last. Each cut is tried with
// none, all and many fixed subsets of the unsynced changes to folders reaching the disk.
void CrashAtEveryCall(const CrashScenario& scenario);

}  // namespace lockstep
