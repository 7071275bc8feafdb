// Finds a job's data files and its tokenizer, and checks them against each other and the model.
#pragma once

#include "absl/status/status.h"
#include "job/job_file.h"
#include "job/known_files.h"

namespace lockstep {

// Replaces the patterns with the paths that they match, and fills the lists of files. Each source
// gets its name and its number of files. The job's model and weights must be resolved.
absl::Status ResolveData(const JobFile& file, const v1::ResolvedJob& earlier,
                         const KnownFiles& known, v1::ResolvedJob& job);

}  // namespace lockstep
