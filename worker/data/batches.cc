#include "worker/data/batches.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "base/status_macros.h"

namespace lockstep {

Batches::Batches(const v1::ResolvedJob& job, Axis data, MemoryPlan& plan)
    : length_(job.spec().data().sequence_length()),
      global_(job.spec().batch().global()),
      micro_tokens_(job.spec().batch().micro() * length_),
      share_(ShareOf(global_, data)),
      order_((job.train_tokens() - 1) / length_, job.spec().data().shuffle(), job.spec().seed()),
      sample_(length_ + 1) {
  const int64_t tokens = share_.count * length_;
  plan.Add(tokens_, DType::kI32, kRows, tokens);
  plan.Add(host_tokens_, DType::kI32, kRows, tokens, Use::kHost);
  plan.Add(losses_, DType::kF32, 1, tokens);
  plan.Add(host_losses_, DType::kF32, 1, tokens, Use::kHost);
}

absl::Status Batches::Open(const v1::ResolvedJob& job) {
  ASSIGN_OR_RETURN(corpus_, Corpus::Open(job));
  return absl::OkStatus();
}

absl::Status Batches::Load(int64_t step, double loss_scale, Stream& stream) {
  const auto row = [&](Row index) { return HostValues<int32_t>(host_tokens_.Rows(index, 1)); };
  for (int64_t i = 0; i < share_.count; ++i) {
    RETURN_IF_ERROR(
        corpus_.Read(order_.At((step - 1) * global_ + share_.first + i) * length_, sample_));
    std::copy_n(sample_.begin(), length_, &row(kIds)[i * length_]);
    std::copy_n(sample_.begin() + 1, length_, &row(kTargets)[i * length_]);
  }
  for (int64_t first = 0; first < tokens(); first += micro_tokens_) {
    const std::span<int32_t> ids = row(kIds).subspan(first, micro_tokens_);
    const std::span<int32_t> order = row(kOrder).subspan(first, micro_tokens_);
    std::iota(order.begin(), order.end(), 0);
    std::ranges::sort(order, {}, [&](int32_t token) { return std::pair(ids[token], token); });
  }
  stream.Run(op::Copy{host_tokens_, tokens_});
  // The mean is over the global batch, so gradients only ever need adding.
  gradient_scale_ = static_cast<float>(loss_scale / (global_ * length_));
  return absl::OkStatus();
}

MicroBatch Batches::At(int index) const {
  const int64_t first = index * micro_tokens_;
  const auto part = [&](Row row) { return tokens_.Rows(row, 1).Elements(first, micro_tokens_); };
  return {.ids = part(kIds),
          .targets = part(kTargets),
          .order = part(kOrder),
          .losses = losses_.Elements(first, micro_tokens_),
          .gradient_scale = gradient_scale_};
}

double Batches::LossSum() const {
  const std::span<float> losses = HostValues<float>(host_losses_);
  return std::accumulate(losses.begin(), losses.end(), 0.0);
}

}  // namespace lockstep
