// The scan: one pass over the gradients that finds their norm, and any inf or NaN.
#pragma once

#include <string>
#include <vector>

#include "proto/control.pb.h"
#include "worker/state/memory_plan.h"
#include "worker/state/model_state.h"

namespace lockstep {

class GradientScan {
 public:
  static constexpr size_t kMaxNames = 8;  // A vote names no more tensors than this.

  // Before their reduction the gradients are in the whole buffers, and after it in the shards.
  enum class Scope : uint8_t { kWhole, kShard };

  // Gradients that leave their buffer after each micro-batch must be scanned each time. `passes` is
  // then the number of micro-batches, and else 1.
  GradientScan(const ModelState& state, Scope scope, int passes, MemoryPlan& plan);

  // Call this before a step's first unit.
  void QueueReset(Stream& stream) const;
  void QueueUnit(int unit, int pass, Stream& stream) const;

  // Call this after the last unit. The results can be read once the stream has finished this.
  void QueueDownload(Stream& stream) const { stream.Run(op::Copy{sums_, host_sums_}); }

  // Sets the squared norm of the elements that this rank owns, and each tensor's share of it.
  void AddNorms(double loss_scale, v1::Vote& vote) const;

  // Sets `sums` and the scaled `squared_norm`, over all tensors, owned or not.
  v1::LocalResult Summarize(double loss_sum) const;

  // Adds the first tensors that are not finite, owned or not, in the order of the backward pass.
  void NameNonfinite(google::protobuf::RepeatedPtrField<std::string>& names) const;
  // Adds those of the same tensors that hold a NaN, rather than only an inf.
  void NameNans(google::protobuf::RepeatedPtrField<std::string>& names) const;

 private:
  const ModelState::Contents& ContentsOf(int unit) const {
    return scope_ == Scope::kWhole ? state_.InWhole(Role::kGradients, unit)
                                   : state_.InShard(Role::kGradients, unit);
  }
  double SumOf(size_t index) const;
  std::vector<size_t> FirstNonfinite() const;

  const ModelState& state_;
  const Scope scope_;
  std::vector<const Parameter*> parameters_;
  std::vector<int64_t> first_of_unit_;  // Where each unit starts in `parameters_`.
  Tensor sums_, host_sums_;  // A row for each pass, and a column for each of `parameters_`.
};

}  // namespace lockstep
