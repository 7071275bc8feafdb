// A job's defaults, and what follows from its keys.
#pragma once

#include <algorithm>

#include "absl/time/time.h"
#include "proto/job.pb.h"

namespace lockstep {

// Returns the defaults alone. The keys that have no default are empty.
v1::JobSpec DefaultJobSpec();
// Those of an external workload, which follow PyTorch's own scaler.
v1::JobSpec DefaultExternalSpec();

inline bool IsExternal(const v1::JobSpec& spec) { return spec.workload() == v1::WORKLOAD_EXTERNAL; }

// Gives a job that was stored before there was a guard the default one.
void AddMissingGuard(v1::JobSpec& spec);

inline bool IsDeterministic(const v1::JobSpec& spec) {
  return !spec.has_deterministic() || spec.deterministic();
}

inline bool HasValidation(const v1::JobSpec& spec) {
  return !spec.data().validation().empty() || spec.data().validation_share() > 0;
}

inline absl::Duration ToDuration(const google::protobuf::Duration& duration) {
  return absl::Seconds(duration.seconds()) + absl::Nanoseconds(duration.nanos());
}

// How long an error that may pass is retried. Peers wait meanwhile, so it is well within a step.
inline absl::Duration RetryPatience(const v1::FaultSpec& faults) {
  return std::min(ToDuration(faults.heartbeat_timeout()), ToDuration(faults.step_timeout()) / 4);
}

// How long one call to the checkpoints' storage may take.
inline absl::Duration StoragePatience(const v1::FaultSpec& faults) {
  return std::min(3 * ToDuration(faults.heartbeat_timeout()),
                  ToDuration(faults.step_timeout()) / 4);
}

}  // namespace lockstep
