// Copies tensors of any size from the device into pageable memory.
#pragma once

#include <array>

#include "absl/status/status.h"
#include "absl/time/time.h"
#include "worker/state/memory_plan.h"

namespace lockstep {

// A GPU copies only to pinned memory, which is slow to allocate and may be scarce. So tensors pass
// through two small pinned buffers: the device fills one while the host empties the other.
class Downloader {
 public:
  // `largest` is the most fp32 elements that a tensor will have.
  Downloader(int64_t largest, MemoryPlan& plan);

  // Waits for the stream. `timeout` is for each piece.
  absl::Status Copy(Tensor from, Tensor to, Stream& stream, absl::Duration timeout) const;

 private:
  std::array<Tensor, 2> staging_;
};

}  // namespace lockstep
