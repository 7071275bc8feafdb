// A rank's part of the model that a job names.
#pragma once

#include <memory>
#include <vector>

#include "models/shared.h"

namespace lockstep {

struct Model {
  // `on_host` is Device::IsHost().
  static Model Make(const v1::ResolvedJob& job, const ModelState& state, bool on_host,
                    MemoryPlan& plan);

  // Once the plan is allocated, and before any pass.
  void QueueConstants(Stream& stream) const;

  std::unique_ptr<Shared> shared;
  std::vector<std::unique_ptr<Unit>> units;  // One for each unit of the parameter table.
  TensorShape boundary;
  Workload workload;
};

}  // namespace lockstep
