// Changes to a job in mid-run, by `lockstep set`. The job file knows nothing of them, so the job
// that is stored lists them, and they are made again each time that the file is read.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "job/job_keys.h"

namespace lockstep {

using Amendments = google::protobuf::RepeatedPtrField<v1::Amendment>;

// Returns an amendment for each key that the assignments, each KEY=VALUE, would change. It is bad
// input if such a key cannot change in mid-run, or if the job would break a rule.
absl::StatusOr<Amendments> ParseAmendments(const v1::ResolvedJob& job,
                                           std::span<const std::string> assignments);

// Makes the amendments, but for those whose key has since got another value in the job file.
// Returns what has changed. After an error the job is as it was.
absl::StatusOr<std::vector<Change>> Amend(const Amendments& amendments, v1::ResolvedJob& job);

// Gives `key` the job file's value again. Returns false if it had no amendment.
absl::StatusOr<bool> Withdraw(const std::string& key, v1::ResolvedJob& job);

// Gives a job that was read from its file all that the run has added to the job `before` it.
absl::Status CarryAdditions(const v1::ResolvedJob& before, v1::ResolvedJob& now);

// Returns the keys that have been edited in the job file since `job` was read from it, and that
// `lockstep set` has not given the same value. Paths and drills are left out.
std::vector<Change> EditsSince(const v1::ResolvedJob& job, const v1::JobSpec& in_file);

}  // namespace lockstep
