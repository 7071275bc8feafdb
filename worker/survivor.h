// What a worker knows of the state in its memory, from one generation to the next.
#pragma once

#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "proto/control.pb.h"
#include "worker/backend.h"
#include "worker/state/kept_state.h"
#include "worker/trainer.h"

namespace lockstep {

// The state is whole at any moment at which a generation can end. Passes and collectives change
// only gradients and derived weights, and an update needs no peer, so one that was queued finishes.
class Survivor {
 public:
  // The trainer has loaded or received the state that the assignment names.
  void Keep(const v1::Assignment& assignment, const Trainer& trainer, const Backend& backend);
  // Call this before anything overwrites the state, and after any fault of the device.
  void Forget() { kept_.reset(); }

  // Call these two before a step is computed, and once its decision has been applied.
  void OnStepBegun() { checksum_.reset(); }
  void OnApplied(const v1::Decision& decision);
  // The next Holding says this, since the generation may have ended before a vote could.
  void SetLastUpdate(const v1::UpdateSize& update) { *holding_.mutable_update() = update; }

  // Whether the worker has the state that the assignment names, for its rank, on that device.
  bool Holds(const v1::Assignment& assignment, const Backend& backend) const;
  // For the next trainer to take over. It is null if nothing is kept.
  Buffer memory() const { return kept_ ? kept_->memory() : nullptr; }

  // Reads the state, and returns corruption if it has another checksum than the one given. After
  // any failure the state is forgotten.
  absl::Status Verify(std::optional<uint32_t> crc32c);

  v1::Holding TakeStock();

  // For `mark`, see checkpoint/mark.h.
  absl::StatusOr<v1::Shard> Rescue(const v1::Rescue& rescue, Storage& storage,
                                   const std::string& mark, Interrupted interrupted);

 private:
  bool Has(const v1::StateId& state) const;

  std::optional<KeptState> kept_;
  v1::Holding holding_;  // All of it but the generation and the checksum.
  // It is remembered while the state stands still, so that damage to the memory shows.
  std::optional<uint32_t> checksum_;
  std::string card_;  // The GPU's identity, or empty on the CPU.
};

// Returns the transfer by which the assignment's rank gets its state, or null.
const v1::Healing::Transfer* IncomingTransfer(const v1::Assignment& assignment);

}  // namespace lockstep
