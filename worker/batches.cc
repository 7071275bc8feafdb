#include "worker/batches.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "base/status_macros.h"
#include "job/batch_order.h"
#include "job/job_file.h"
#include "job/resized.h"
#include "worker/read_input.h"

namespace lockstep {

Batches::Batches(const v1::ResolvedJob& job, Kind kind, Axis data, MemoryPlan& plan)
    : kind_(kind),
      patience_(RetryPatience(job.spec().faults())),
      padding_token_(job.model().has_padding_token() ? job.model().padding_token() : -1),
      length_(job.spec().data().sequence_length()),
      global_(job.spec().batch().global()),
      micro_tokens_(job.spec().batch().micro() * length_),
      micro_batches_(MicroBatchesOf(job.spec())),
      data_(data),
      samples_(std::max<int64_t>(TokensIn(FilesOf(job)) - 1, 0) / length_),
      order_(samples_, kind == Kind::kTraining && job.spec().data().shuffle(), job.spec().seed()),
      sample_(length_ + 1),
      mask_(length_) {
  if (kind == Kind::kValidation && job.spec().data().validation().empty()) return;
  const int64_t tokens = micro_batches_ * micro_tokens_;
  plan.Add(tokens_, DType::kI32, kRows, tokens);
  plan.Add(host_tokens_, DType::kI32, kRows, tokens, Use::kHost);
  plan.Add(losses_, DType::kF32, 1, tokens);
  plan.Add(host_losses_, DType::kF32, 1, tokens, Use::kHost);
}

absl::Status Batches::Open(const v1::ResolvedJob& job) {
  const auto open = [&] { return Corpus::Open(FilesOf(job), job.model().vocabulary()); };
  ASSIGN_OR_RETURN(corpus_, ReadInput(patience_, open));
  next_of_id_.resize(job.model().vocabulary() + 1);
  return absl::OkStatus();
}

absl::Status Batches::Load(int64_t batch, int rotation, double loss_scale, Stream& stream) {
  share_ = ShareOf(global_, {(data_.index + rotation) % data_.size, data_.size});
  const auto row = [&](Row index) { return HostValues<int32_t>(host_tokens_.Rows(index, 1)); };
  supervised_ = 0;
  for (int64_t i = 0; i < losses_.size() / length_; ++i) {
    // Padding repeats the rank's own samples, so it cannot overflow where they do not.
    const int64_t drawn = (batch - 1) * global_ + share_.first + i % share_.count;
    const bool padding = i >= share_.count || (kind_ == Kind::kValidation && drawn >= samples_);
    const int64_t first = order_.At(drawn) * length_;
    RETURN_IF_ERROR(ReadInput(patience_, [&] { return corpus_.Read(first, sample_); }));
    RETURN_IF_ERROR(ReadMask(first + 1));
    if (padding) std::ranges::fill(mask_, 0);
    std::copy_n(sample_.begin(), length_, &row(kIds)[i * length_]);
    for (int64_t t = 0; t < length_; ++t)
      row(kTargets)[i * length_ + t] = mask_[t] != 0 ? sample_[t + 1] : -1;
    supervised_ += length_ - std::ranges::count(mask_, 0);
  }
  std::ranges::replace_copy(row(kIds), row(kLearningIds).begin(), padding_token_, -1);
  for (int64_t first = 0; first < losses_.size(); first += micro_tokens_) {
    SortById(row(kLearningIds).subspan(first, micro_tokens_),
             row(kOrder).subspan(first, micro_tokens_));
  }
  stream.Run(op::Copy{host_tokens_, tokens_});
  // The mean is over the global batch, so gradients only ever need adding.
  ASSIGN_OR_RETURN(const int64_t all, CountSupervised(batch));
  gradient_scale_ = static_cast<float>(loss_scale / std::max<int64_t>(all, 1));
  return absl::OkStatus();
}

// A counting sort. The device is idle meanwhile, and sorting by comparisons takes 5 ms for
// 65,536 tokens.
void Batches::SortById(std::span<const int32_t> ids, std::span<int32_t> order) {
  // The padding token's id is -1, so each id's place is one further on.
  std::ranges::fill(next_of_id_, 0);
  for (const int32_t id : ids) ++next_of_id_[id + 1];
  std::exclusive_scan(next_of_id_.begin(), next_of_id_.end(), next_of_id_.begin(), 0);
  for (int32_t token = 0; token < std::ssize(ids); ++token)
    order[next_of_id_[ids[token] + 1]++] = token;
}

// Each rank reads the others' masks too, a byte a token, which spares a collective before the
// passes.
absl::StatusOr<int64_t> Batches::CountSupervised(int64_t batch) {
  if (!corpus_.has_masks() || kind_ == Kind::kValidation) return global_ * length_;
  int64_t count = 0;
  for (int64_t i = 0; i < global_; ++i) {
    RETURN_IF_ERROR(ReadMask(order_.At((batch - 1) * global_ + i) * length_ + 1));
    count += length_ - std::ranges::count(mask_, 0);
  }
  return count;
}

absl::Status Batches::ReadMask(int64_t first) {
  return ReadInput(patience_, [&] { return corpus_.ReadMask(first, mask_); });
}

MicroBatch Batches::At(int index) const {
  const int64_t first = index * micro_tokens_;
  const auto part = [&](Row row) { return tokens_.Rows(row, 1).Elements(first, micro_tokens_); };
  return {.ids = part(kIds),
          .learning_ids = part(kLearningIds),
          .targets = part(kTargets),
          .order = part(kOrder),
          .losses = losses_.Elements(first, micro_tokens_),
          .gradient_scale = gradient_scale_};
}

double Batches::LossSum() const {
  const std::span<float> losses = HostValues<float>(host_losses_);
  return std::accumulate(losses.begin(), losses.end(), 0.0);
}

void Batches::AddSampleLosses(google::protobuf::RepeatedField<float>& losses) const {
  const std::span<int32_t> targets = HostValues<int32_t>(host_tokens_.Rows(kTargets, 1));
  for (int64_t i = 0; i < Overlap(share_, {0, kMostSamplesExplained}).count; ++i) {
    const std::span<float> own = HostValues<float>(host_losses_).subspan(i * length_, length_);
    const int64_t supervised =
        length_ - std::ranges::count(targets.subspan(i * length_, length_), -1);
    const double sum = std::accumulate(own.begin(), own.end(), 0.0);
    losses.Add(supervised > 0 ? static_cast<float>(sum / supervised) : NAN);
  }
}

}  // namespace lockstep
