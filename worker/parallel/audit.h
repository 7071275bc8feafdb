// The audit: checksums of each part of a rank's state that another rank should hold too. The
// coordinator compares them, and so finds copies that have drifted apart.
#pragma once

#include <span>

#include "proto/control.pb.h"
#include "worker/state/model_state.h"

namespace lockstep {

class Audit {
 public:
  // `timeout` is for each wait on the device.
  Audit(const ModelState& state, absl::Duration timeout, MemoryPlan& plan);

  // Call this between a step's backward pass and its update, when the weights have been gathered.
  absl::Status AddDigests(Stream& stream, v1::Vote& vote) const;

  // For the `flip` drill: flips one bit of the named tensor, if the rank keeps any of it.
  absl::Status FlipBit(const std::string& tensor, Stream& stream) const;

 private:
  // Adds one digest for each parameter, which covers all of `roles`. They must be sharded alike.
  absl::Status AddDigests(std::span<const Role> roles, int unit, Stream& stream,
                          v1::Vote& vote) const;
  absl::StatusOr<uint32_t> Checksum(std::span<const Role> roles, int unit, op::Segment segment,
                                    Stream& stream) const;
  // Returns the first of `values` in host memory, as many as fit.
  absl::StatusOr<Tensor> Download(Tensor values, Stream& stream) const;

  const ModelState& state_;
  const absl::Duration timeout_;
  Tensor staging_;
};

}  // namespace lockstep
