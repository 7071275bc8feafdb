// A coordinator reads the job file only when it starts. An operator who edits the file during a
// pause is told so on `lockstep resume`.
#pragma once

#include <string>

#include "coordinator/server/options.h"

namespace lockstep {

// Returns a warning if the file no longer gives `job`, and otherwise an empty string. It waits only
// briefly for the file, which may be on storage that hangs.
std::string DescribeIgnoredEdits(const CoordinatorOptions& options, const v1::ResolvedJob& job);

}  // namespace lockstep
