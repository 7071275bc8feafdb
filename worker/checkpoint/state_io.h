// Moves a rank's fp32 state between the device and files, through a small host buffer.
#pragma once

#include <filesystem>
#include <functional>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "proto/control.pb.h"
#include "worker/model_state.h"

namespace lockstep {

// Writes a box of a parameter's logical tensor, with rows `stride` apart.
using TensorSource =
    std::function<absl::Status(const Parameter&, const Box&, float* out, int64_t stride)>;

class StateIo {
 public:
  // `timeout` is for each wait on the device.
  StateIo(const ModelState& state, absl::Duration timeout, MemoryPlan& plan);

  // Fills one role with this rank's slices, and its padding with 0. The master weights are also
  // cast to model precision.
  absl::Status Load(Role role, const TensorSource& source, Stream& stream) const;

  // Writes the master weights and moments that this rank owns. Sets the result's file, size and
  // checksum.
  absl::StatusOr<v1::Shard> WriteShard(const std::filesystem::path& file, Stream& stream) const;

 private:
  // Calls `visit` with as many of `rows` at a time as fit in the staging buffer.
  absl::Status ForEachChunk(const Parameter& parameter, int64_t rows,
                            absl::FunctionRef<absl::Status(Range rows, Tensor staged)> visit) const;

  const ModelState& state_;
  const absl::Duration timeout_;
  Tensor staging_;
};

}  // namespace lockstep
