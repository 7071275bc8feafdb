// A rank's state between generations, when it may have no trainer.
#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "worker/state/model_state.h"
#include "worker/state/shard_file.h"

namespace lockstep {

// It is no copy: it shares the trainer's memory, and keeps that and the device alive. Each method
// reads the state on a stream of its own, so no queued work may be changing it.
class KeptState {
 public:
  // `memory` is MemoryPlan::state_memory(). `timeout` limits each wait for the device.
  KeptState(const ModelState& state, Buffer memory, std::shared_ptr<Device> device,
            Architecture model, absl::Duration timeout);

  const Buffer& memory() const { return memory_; }
  const Position& position() const { return position_; }

  // Covers ModelState::Essentials(), so it is equal on all ranks that hold the same part.
  absl::StatusOr<uint32_t> Checksum() const;

  // Writes and commits the shard that this rank would own if `copy` were its place among the copies
  // of the state.
  absl::StatusOr<v1::Shard> Save(Storage& storage, const std::filesystem::path& file, Axis copy,
                                 Interrupted interrupted) const;

 private:
  const std::shared_ptr<Device> device_;
  const Buffer memory_;
  const Architecture model_;
  const Position position_;
  const std::vector<ModelState::StoredRole> roles_;
  const std::vector<Tensor> essentials_;
  const absl::Duration timeout_;
};

}  // namespace lockstep
