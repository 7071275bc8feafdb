// How far an update has moved the weights. The optimizer sums the squares in its own pass.
#pragma once

#include <vector>

#include "proto/control.pb.h"
#include "worker/state/memory_plan.h"
#include "worker/state/model_state.h"

namespace lockstep {

class UpdateMeter {
 public:
  UpdateMeter(const ModelState& state, MemoryPlan& plan);

  // Has room for one sum for each segment of the unit's shard.
  Tensor SumsOf(int unit) const {
    return sums_.Elements(first_of_unit_[unit], first_of_unit_[unit + 1] - first_of_unit_[unit]);
  }

  // Call this once the update of that number is queued.
  void QueueDownload(int64_t adam_count, Stream& stream);
  // Call this when the state is replaced.
  void Forget() { adam_count_ = 0; }

  // Requires that the stream has finished the download. The count is 0 if there has been none.
  v1::UpdateSize Read() const;

 private:
  std::vector<int64_t> first_of_unit_ = {0};
  // For each segment, whether it counts here. Each element counts once in a copy of the state.
  std::vector<bool> counts_;
  Tensor sums_, host_sums_;
  int64_t adam_count_ = 0;
};

}  // namespace lockstep
