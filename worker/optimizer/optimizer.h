// The rule by which gradients change the weights.
#pragma once

#include <string>
#include <vector>

#include "proto/control.pb.h"
#include "worker/optimizer/update_meter.h"
#include "worker/state/model_state.h"

namespace lockstep {

// An optimizer declares its state, and holds none of it. ModelState allocates and shards what it
// declares, and checkpoints and audits cover that without knowing what it means.
class Optimizer {
 public:
  virtual ~Optimizer() = default;

  // Names the optimizer's slots. A slot is one fp32 value for each trained element, which starts at
  // 0. Slot number i has the role SlotRole(i), and checkpoints store it under its name.
  virtual std::vector<std::string> Slots() const = 0;

  // Queues the update of the rank's shards. Every hyperparameter comes from the decision, so that a
  // step that is repeated after a recovery gets the same ones.
  virtual void QueueUpdate(const v1::Decision& decision, const ModelState& state,
                           const UpdateMeter& meter, Stream& stream) const = 0;
};

}  // namespace lockstep
