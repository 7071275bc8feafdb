// Which releases understand a job. Protobuf passes over the fields that it does not know, so
// without this an older program would take a newer job for another one, and train that.
#pragma once

#include "job/layout.h"
#include "proto/job.pb.h"

namespace lockstep {

inline constexpr int kNewestJobVersion = 4;

// Returns the lowest version that has all that the job uses. Records and checkpoints are written
// with it, and the coordinator refuses a worker whose newest version is lower.
inline int VersionOf(const v1::ResolvedJob& job) {
  const v1::ParallelSpec& parallel = job.spec().parallel();
  const bool in_groups = parallel.zero() > 0 && CopiesOfState(parallel) > 1;
  if (in_groups || FewestReplicas(parallel) < parallel.data()) return 4;
  if (job.spec().checkpoint().dir().starts_with("s3://")) return 3;
  const bool needs_second = !job.model().family_name().empty() || !job.model().frozen().empty() ||
                            job.spec().optimizer().schedule() == v1::OptimizerSpec::SCHEDULE_WSD;
  return needs_second ? 2 : 1;
}

}  // namespace lockstep
