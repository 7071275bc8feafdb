// Which of a GPU's fast paths a generation takes.
#pragma once

#include <string>

#include "absl/status/statusor.h"
#include "worker/device_agreement.h"

namespace lockstep {

struct FastPathChoice {
  v1::GpuChoices choices;
  std::string description;  // For people, such as "with fused attention".
};

// Probes what the plan says to try, and sets the GPU to what passed on every rank. All ranks
// take the same paths, so that a step's bits do not depend on which worker has which rank.
// `probed` says that this GPU has already passed those probes, in an earlier generation.
absl::StatusOr<FastPathChoice> ChooseFastPaths(const v1::Assignment& assignment,
                                               const v1::DevicePlan& plan, bool probed,
                                               cuda::Gpu& gpu, Rendezvous& rendezvous);

}  // namespace lockstep
