// Brings a rank's state from files to the device, through a small host buffer.
#pragma once

#include <filesystem>
#include <functional>

#include "absl/status/status.h"
#include "absl/time/time.h"
#include "checkpoint/manifest.h"
#include "storage/storage.h"
#include "worker/state/model_state.h"

namespace lockstep {

// Fills `out` with a box of a parameter's whole tensor, with rows `stride` elements apart.
using TensorSource =
    std::function<absl::Status(const Parameter&, const Box&, float* out, int64_t stride)>;

class StateLoader {
 public:
  // `timeout` limits each wait for the device. `state` must outlive the loader.
  StateLoader(const ModelState& state, absl::Duration timeout, MemoryPlan& plan);

  // Fills this rank's shards of one role, and their padding with 0. The master weights are also
  // cast to model precision.
  absl::Status Load(Role role, const TensorSource& source, Stream& stream) const;

  void QueueWeightsFromMaster(Stream& stream) const;

  // Loads the state before step 1: all weights from `weights`, and 0 in the optimizer's slots.
  absl::Status LoadInitial(const TensorSource& weights, Stream& stream) const;

  // Loads the checkpoint of `step`. The error is kCorruption only if the checkpoint is damaged: a
  // failed read keeps its own class. The ranks share the work of verifying checksums, so the state
  // can be trusted only once every rank has succeeded.
  absl::Status LoadCheckpoint(Storage& storage, const std::filesystem::path& folder, int64_t step,
                              Axis rank, Stream& stream) const;

 private:
  const ModelState& state_;
  const absl::Duration timeout_;
  Tensor staging_;
  // Frozen weights have no fp32 copy to be cast from, so they pass through this one on the device.
  Tensor cast_source_;
};

}  // namespace lockstep
