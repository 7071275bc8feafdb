// torch.optim.AdamW, as one pass that also unscales, clips and casts back to model precision.
#pragma once

#include "worker/optimizer/optimizer.h"

namespace lockstep {

class AdamW final : public Optimizer {
 public:
  std::vector<std::string> Slots() const override;
  void QueueUpdate(const v1::Decision& decision, const ModelState& state, const UpdateMeter& meter,
                   Stream& stream) const override;
};

}  // namespace lockstep
