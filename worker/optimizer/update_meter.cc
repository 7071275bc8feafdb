#include "worker/optimizer/update_meter.h"

#include <algorithm>

namespace lockstep {

UpdateMeter::UpdateMeter(const ModelState& state, MemoryPlan& plan) {
  const Position& position = state.position();
  for (int unit = 0; unit < state.units(); ++unit) {
    for (const Parameter* parameter : state.InShard(Role::kMaster, unit).parameters) {
      counts_.push_back(position.tensor.index % parameter->copies == 0 &&
                        (!parameter->mirrored || position.first_stage()));
    }
    first_of_unit_.push_back(std::ssize(counts_));
  }
  const int64_t cols = std::max<int64_t>(std::ssize(counts_), 1);  // A shard may be all padding.
  plan.Add(sums_, DType::kF64, 1, cols);
  plan.Add(host_sums_, DType::kF64, 1, cols, Use::kHost);
}

void UpdateMeter::QueueDownload(int64_t adam_count, Stream& stream) {
  adam_count_ = adam_count;
  stream.Run(op::Copy{sums_, host_sums_});
}

v1::UpdateSize UpdateMeter::Read() const {
  v1::UpdateSize size;
  size.set_adam_count(adam_count_);
  for (size_t i = 0; i < counts_.size() && adam_count_ > 0; ++i) {
    if (counts_[i]) size.set_squared_norm(size.squared_norm() + HostValues<double>(host_sums_)[i]);
  }
  return size;
}

}  // namespace lockstep
