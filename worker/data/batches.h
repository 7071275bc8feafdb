// A rank's share of each step's batch, on its way to the device, and its losses on their way back.
#pragma once

#include <cstdint>
#include <vector>

#include "job/corpus.h"
#include "job/layout.h"
#include "job/sample_order.h"
#include "worker/memory_plan.h"
#include "worker/model/unit.h"

namespace lockstep {

class Batches {
 public:
  Batches(const v1::ResolvedJob& job, Axis data, MemoryPlan& plan);

  absl::Status Open(const v1::ResolvedJob& job);  // Before the first step.

  // Queues the upload. The stream must have finished the step before.
  absl::Status Load(int64_t step, double loss_scale, Stream& stream);

  int micro_batches() const { return static_cast<int>(share_.count * length_ / micro_tokens_); }
  MicroBatch At(int index) const;

  // The losses can be read once the stream has finished this.
  void QueueLossDownload(Stream& stream) const { stream.Run(op::Copy{losses_, host_losses_}); }
  double LossSum() const;
  int64_t tokens() const { return losses_.size(); }

 private:
  enum Row : uint8_t { kIds, kTargets, kOrder, kRows };

  Corpus corpus_;
  const int64_t length_;
  const int64_t global_;
  const int64_t micro_tokens_;
  const Range share_;  // Of the global batch's samples.
  const SampleOrder order_;
  float gradient_scale_ = 0;

  std::vector<int32_t> sample_;
  Tensor host_tokens_, tokens_;  // [kRows, this rank's tokens]
  Tensor host_losses_, losses_;
};

}  // namespace lockstep
