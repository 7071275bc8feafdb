// The units that one rank runs: its pipeline stage of the model.
#pragma once

#include <memory>
#include <vector>

#include "models/layers/unit.h"

namespace lockstep {

struct Stage {
  // `table` is the rank's own. The result keeps no reference to any argument.
  static Stage Build(const Architecture& model, const ParameterTable& table,
                     const StageSetup& setup);

  std::vector<std::unique_ptr<Unit>> units;  // One for each unit of the table.
  TensorShape hidden;                        // Of the tensor between two units.
  MemoryNeeds memory;
  Workload workload;
};

}  // namespace lockstep
