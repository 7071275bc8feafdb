// From a job's `epochs` to its steps.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>

#include "proto/job.pb.h"

namespace lockstep {

// Returns the step at which the run is so far into its data. A fork's steps include its parent's.
inline int64_t StepsForEpochs(double epochs, const v1::ResolvedJob& job) {
  constexpr double kRounding = 1e-12, kFarTooMany = 0x1p53;
  const double batches =
      std::ceil(std::min(epochs * job.batches_per_epoch(), kFarTooMany) * (1 - kRounding));
  return std::max<int64_t>(static_cast<int64_t>(batches) + job.fork().step() - job.fork().batch(),
                           1);
}

inline void SettleEpochs(v1::ResolvedJob& job) {
  if (job.spec().has_epochs())
    job.mutable_spec()->set_steps(StepsForEpochs(job.spec().epochs(), job));
}

}  // namespace lockstep
