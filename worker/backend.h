// A rank's device, chosen in agreement with the other ranks.
#pragma once

#include <memory>
#include <optional>
#include <string>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "kernels/cuda/device.h"
#include "kernels/device.h"
#include "proto/control.pb.h"
#include "worker/collectives/group.h"

namespace lockstep {

struct Backend {
  std::shared_ptr<Device> device;
  cuda::Gpu* gpu = nullptr;  // The same device, if it is a GPU.
  int cpu_threads = 0;       // If it is not.
  bool staged = false;       // Ranks share a GPU, so their collectives go through host memory.
  v1::ResolvedJob job;       // The assignment's, on its replicas, with a micro-batch that fits.
  std::optional<v1::GpuChoices> gpu_choices;
  std::string description;  // For the log: what was chosen, and why if that is not obvious.
};

// The job's `threads`, or else this worker's share of its host's cores.
int ThreadsOf(const v1::Assignment& assignment);

// Agrees with the other ranks on devices, the micro-batch and fast paths, and opens this rank's
// device into `backend`.
//
// `backend` may come from an earlier generation with the same job, replicas and rank. If the
// agreement is the same as then, the device and all that is allocated on it stay. Otherwise
// `release_memory` is called first, and must free those allocations.
absl::Status SettleBackend(const v1::Assignment& assignment, Rendezvous& rendezvous,
                           absl::FunctionRef<void()> release_memory, Backend& backend);

// Fails if the job needs a GPU. `why` says why this host has none.
absl::Status RefuseCpu(const v1::JobSpec& spec, std::string_view why);

}  // namespace lockstep
