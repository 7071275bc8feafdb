#include "worker/state/state_loader.h"

#include <algorithm>

#include "absl/time/clock.h"
#include "base/error.h"
#include "base/status_macros.h"

namespace lockstep {
namespace {

constexpr int64_t kStagingElements = 1 << 18;

absl::StatusOr<TensorStore> OpenChecked(Storage& storage, const std::filesystem::path& folder,
                                        int64_t step, Axis rank) {
  ASSIGN_OR_RETURN(const v1::Manifest manifest, ReadManifest(storage, folder));
  if (manifest.step() != step)
    return CorruptionError(folder.string(), ": holds step ", manifest.step(), ", not ", step, ".");
  return OpenShards(storage, folder, manifest, rank);
}

}  // namespace

StateLoader::StateLoader(const ModelState& state, absl::Duration timeout, MemoryPlan& plan)
    : state_(state), timeout_(timeout) {
  plan.Add(staging_, DType::kF32, 1, kStagingElements, Use::kHost);
  if (state.has_frozen_weights() && state.has_separate_weights())
    plan.Add(cast_source_, DType::kF32, 1, kStagingElements);
}

absl::Status StateLoader::Load(Role role, const TensorSource& source, Stream& stream) const {
  for (int unit = 0; unit < state_.units(); ++unit) {
    const ParameterGroup& group = state_.GroupOf(role, unit);
    const Tensor flat = state_.Shard(role, unit);
    for (int64_t first = 0; first < flat.size(); first += staging_.size()) {
      const Tensor staged = staging_.Elements(0, std::min(staging_.size(), flat.size() - first));
      const std::span<float> values = HostValues<float>(staged);
      const int64_t start = group.shard.first + first;
      std::ranges::fill(values, 0);
      for (const auto& [parameter, box, offset] : group.PiecesIn({start, staged.size()}))
        RETURN_IF_ERROR(source(*parameter, box, &values[offset - start], parameter->cols));
      const Tensor destination = flat.Elements(first, staged.size());
      if (destination.dtype() == DType::kF32) {
        stream.Run(op::Copy{staged, destination});
      } else {
        const Tensor on_device = cast_source_.Elements(0, staged.size());
        stream.Run(op::Copy{staged, on_device});
        stream.Run(op::Cast{on_device, destination});
      }
      RETURN_IF_ERROR(stream.Wait(absl::Now() + timeout_));
    }
  }
  if (role == Role::kMaster) QueueWeightsFromMaster(stream);
  return stream.status();
}

void StateLoader::QueueWeightsFromMaster(Stream& stream) const {
  if (!state_.has_separate_weights()) return;
  for (int unit = 0; unit < state_.units(); ++unit) {
    const Tensor master = state_.Shard(Role::kMaster, unit);
    if (master.size() > 0) stream.Run(op::Cast{master, state_.Shard(Role::kWeights, unit)});
  }
}

absl::Status StateLoader::LoadInitial(const TensorSource& weights, Stream& stream) const {
  for (const ModelState::StoredRole& stored : state_.stored_roles()) {
    if (stored.role == Role::kMaster) continue;
    for (int unit = 0; unit < state_.units(); ++unit) {
      const Tensor slot = state_.Kept(stored.role, unit);
      if (slot.size() > 0) stream.Run(op::Fill{slot, 0});
    }
  }
  RETURN_IF_ERROR(Load(Role::kFrozenWeights, weights, stream));
  return Load(Role::kMaster, weights, stream);
}

absl::Status StateLoader::LoadCheckpoint(Storage& storage, const std::filesystem::path& folder,
                                         int64_t step, Axis rank, Stream& stream) const {
  ASSIGN_OR_RETURN(const TensorStore store, OpenChecked(storage, folder, step, rank));
  for (const ModelState::StoredRole& stored : state_.stored_roles()) {
    const auto read = [&](const Parameter& parameter, const Box& box, float* out, int64_t stride) {
      return store.Read(StoredName(stored.name, parameter.name), box, out, stride);
    };
    RETURN_IF_ERROR(Load(stored.role, read, stream));
  }
  return absl::OkStatus();
}

}  // namespace lockstep
