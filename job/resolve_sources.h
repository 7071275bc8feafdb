// Settles how each of a job's sources gives samples, and what follows from that.
#pragma once

#include "absl/status/status.h"
#include "job/job_file.h"

namespace lockstep {

// Completes the sources that ResolveData() has listed, adds those that are held out, and turns
// `epochs` into steps.
absl::Status ResolveSources(const JobFile& file, const v1::ResolvedJob& earlier,
                            v1::ResolvedJob& job);

}  // namespace lockstep
