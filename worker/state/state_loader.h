// Brings a rank's fp32 state from files to the device, through a small host buffer.
#pragma once

#include <filesystem>
#include <functional>
#include <string_view>
#include <utility>

#include "absl/status/status.h"
#include "absl/time/time.h"
#include "checkpoint/manifest.h"
#include "worker/state/model_state.h"

namespace lockstep {

inline constexpr std::pair<Role, std::string_view> kStoredRoles[] = {
    {Role::kMaster, kMasterRole},
    {Role::kFirstMoment, kFirstMomentRole},
    {Role::kSecondMoment, kSecondMomentRole}};

// Writes a box of a parameter's logical tensor, with rows `stride` apart.
using TensorSource =
    std::function<absl::Status(const Parameter&, const Box&, float* out, int64_t stride)>;

class StateLoader {
 public:
  // `timeout` is for each wait on the device.
  StateLoader(const ModelState& state, absl::Duration timeout, MemoryPlan& plan);

  // Fills this rank's shards of one role, and their padding with 0. The master weights are also
  // cast to model precision.
  absl::Status Load(Role role, const TensorSource& source, Stream& stream) const;

  // Whatever is wrong with the checkpoint is DATA_LOSS. The ranks share the work of checking it, so
  // it is whole only if all of them succeed.
  absl::Status LoadCheckpoint(const std::filesystem::path& folder, int64_t step, Axis rank,
                              Stream& stream) const;

 private:
  const ModelState& state_;
  const absl::Duration timeout_;
  Tensor staging_;
};

}  // namespace lockstep
