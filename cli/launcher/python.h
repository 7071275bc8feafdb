// Finds a Python and the `lockstep` package for it, and runs a module of that package.
#pragma once

#include <string>
#include <vector>

#include "absl/status/statusor.h"

namespace lockstep {

// Runs `python -m MODULE ARGUMENTS...` to its end, and returns its exit code. The
// module's stdout goes to stderr, since stdout is kept for the results of the calling verb.
absl::StatusOr<int> RunPythonModule(const std::string& module,
                                    const std::vector<std::string>& arguments);

}  // namespace lockstep
