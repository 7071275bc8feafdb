// Checksums of all that a rank holds and another should hold too.
#pragma once

#include "proto/control.pb.h"
#include "worker/state/model_state.h"

namespace lockstep {

class Audit {
 public:
  // `timeout` is for each wait on the device.
  Audit(const ModelState& state, absl::Duration timeout, MemoryPlan& plan);

  // Between a step's backward pass and its update, when the weights have been gathered.
  absl::Status AddDigests(Stream& stream, v1::Vote& vote) const;

  // A drill: flips a bit in a copy of the tensor, if the rank keeps one.
  absl::Status FlipBit(const std::string& tensor, Stream& stream) const;

 private:
  absl::Status AddDigests(std::initializer_list<Role> roles, int unit, Stream& stream,
                          v1::Vote& vote) const;
  absl::StatusOr<Tensor> Download(Tensor values, Stream& stream) const;  // As many as fit.
  const ModelState::Contents& KeptContents(Role role, int unit) const;

  const ModelState& state_;
  const absl::Duration timeout_;
  Tensor staging_;
};

}  // namespace lockstep
