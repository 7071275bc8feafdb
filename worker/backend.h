// A rank's device, and the collectives that suit it and its peers'.
#pragma once

#include <memory>
#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "kernels/device.h"
#include "proto/control.pb.h"
#include "worker/collectives/group.h"

namespace lockstep {

struct Backend {
  std::unique_ptr<Device> device;
  Groups groups;
  v1::ResolvedJob job;      // With the micro-batch that fits every rank.
  std::string description;  // For people: what was chosen, and why if that is not obvious.
  std::optional<v1::GpuChoices> gpu_choices;
};

// `address` is where peers reach this host. Returns when they are all connected.
absl::StatusOr<Backend> OpenBackend(const v1::Assignment& assignment, const std::string& address,
                                    Rendezvous& rendezvous);

}  // namespace lockstep
