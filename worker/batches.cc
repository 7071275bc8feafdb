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

Batches::Batches(const v1::ResolvedJob& job, Split split, Axis data, MemoryPlan& plan)
    : split_(split),
      patience_(RetryPatience(job.spec().faults())),
      padding_token_(job.model().has_padding_token() ? job.model().padding_token() : -1),
      length_(job.spec().data().sequence_length()),
      global_(job.spec().batch().global()),
      micro_tokens_(job.spec().batch().micro() * length_),
      micro_batches_(MicroBatchesOf(job.spec())),
      data_(data),
      piece_(length_ + 1),
      mask_(length_) {
  if (split == Split::kValidation && !HasValidation(job.spec())) return;
  const int64_t tokens = micro_batches_ * micro_tokens_;
  plan.Add(tokens_, DType::kI32, kRows, tokens);
  plan.Add(host_tokens_, DType::kI32, kRows, tokens, Use::kHost);
  plan.Add(losses_, DType::kF32, 1, tokens);
  plan.Add(host_losses_, DType::kF32, 1, tokens, Use::kHost);
  if (const int64_t documents = DocumentsOf(job); documents > 0) {
    plan.Add(documents_, DType::kI32, micro_batches_, documents + 1);
    plan.Add(host_documents_, DType::kI32, micro_batches_, documents + 1, Use::kHost);
    starts_.reserve(documents);
  }
}

// What is left of a sample after its rows is one more document.
int64_t Batches::DocumentsOf(const v1::ResolvedJob& job) {
  const int64_t rows = MostRowsPerSample(job);
  return rows > 0 ? job.spec().batch().micro() * (rows + 1) : 0;
}

absl::Status Batches::Open(const v1::ResolvedJob& job) {
  const auto open = [&] {
    return Corpus::Open(CorpusFiles(job, split_), job.model().vocabulary());
  };
  ASSIGN_OR_RETURN(corpus_, ReadInput(patience_, open));
  if (sampler_.sources() == 0) {
    ASSIGN_OR_RETURN(sampler_, ReadInput(patience_, [&] { return Sampler::Open(job, split_); }));
  }
  next_of_id_.resize(job.model().vocabulary() + 1);
  return absl::OkStatus();
}

int64_t Batches::Select(int source) {
  source_ = source;
  return (sampler_.source(source).samples() + global_ - 1) / global_;
}

Sample Batches::SampleAt(int64_t drawn) {
  if (split_ == Split::kTraining) return sampler_.At(drawn);
  Source& source = sampler_.source(source_);
  Sample sample = source.At(drawn % source.samples());
  sample.padding |= drawn >= source.samples();
  return sample;
}

absl::Status Batches::Load(int64_t batch, int rotation, double loss_scale, Stream& stream) {
  share_ = ShareOf(global_, {(data_.index + rotation) % data_.size, data_.size});
  const int64_t micro = micro_tokens_ / length_;
  supervised_ = 0;
  starts_.clear();
  for (int64_t slot = 0; slot < micro_batches_ * micro; ++slot) {
    // Padding repeats the rank's own samples, so it cannot overflow where they do not.
    Sample sample = SampleAt((batch - 1) * global_ + share_.first + slot % share_.count);
    sample.padding |= slot >= share_.count;
    RETURN_IF_ERROR(Place(sample, slot));
    if ((slot + 1) % micro == 0) ListDocuments(static_cast<int>(slot / micro));
  }
  std::ranges::replace_copy(HostRow(kIds), HostRow(kLearningIds).begin(), padding_token_, -1);
  for (int64_t first = 0; first < losses_.size(); first += micro_tokens_) {
    SortById(HostRow(kLearningIds).subspan(first, micro_tokens_),
             HostRow(kOrder).subspan(first, micro_tokens_));
  }
  stream.Run(op::Copy{host_tokens_, tokens_});
  if (documents_) stream.Run(op::Copy{host_documents_, documents_});
  // The mean is over the global batch, so gradients only ever need adding.
  ASSIGN_OR_RETURN(const int64_t all, CountSupervised(batch));
  gradient_scale_ = static_cast<float>(loss_scale / std::max<int64_t>(all, 1));
  return absl::OkStatus();
}

absl::Status Batches::Place(const Sample& sample, int64_t slot) {
  const std::span<int32_t> ids = HostRow(kIds).subspan(slot * length_, length_);
  const std::span<int32_t> targets = HostRow(kTargets).subspan(slot * length_, length_);
  const int64_t start = slot * length_ % micro_tokens_;
  std::ranges::fill(targets, -1);
  int64_t filled = 0;
  for (const Range piece : sample.pieces) {
    piece_.resize(piece.count);
    RETURN_IF_ERROR(ReadInput(patience_, [&] { return corpus_.Read(piece.first, piece_); }));
    RETURN_IF_ERROR(ReadMask(piece));
    starts_.push_back(static_cast<int32_t>(start + filled));
    for (int64_t t = 0; t < piece.count - 1; ++t, ++filled) {
      ids[filled] = piece_[t];
      if (mask_[t] != 0 && !sample.padding) targets[filled] = piece_[t + 1];
    }
  }
  // The rest repeats the sample's start, for the same reason as in Load().
  if (filled < length_) starts_.push_back(static_cast<int32_t>(start + filled));
  for (int64_t t = filled; t < length_; ++t) ids[t] = ids[t - filled];
  supervised_ += length_ - std::ranges::count(targets, -1);
  return absl::OkStatus();
}

void Batches::ListDocuments(int micro_batch) {
  if (documents_) {
    const std::span<int32_t> offsets = HostValues<int32_t>(host_documents_.Rows(micro_batch, 1));
    std::ranges::fill(offsets, micro_tokens_);
    std::ranges::copy(starts_, offsets.begin());
  }
  starts_.clear();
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
  if (split_ == Split::kValidation || (!corpus_.has_masks() && !documents_))
    return global_ * length_;
  int64_t count = 0;
  for (int64_t i = 0; i < global_; ++i) {
    const Sample sample = SampleAt((batch - 1) * global_ + i);
    if (sample.padding) continue;
    for (const Range piece : sample.pieces) {
      RETURN_IF_ERROR(ReadMask(piece));
      count += std::ssize(mask_) - std::ranges::count(mask_, 0);
    }
  }
  return count;
}

absl::Status Batches::ReadMask(Range piece) {
  mask_.resize(piece.count - 1);
  return ReadInput(patience_, [&] { return corpus_.ReadMask(piece.first + 1, mask_); });
}

MicroBatch Batches::At(int index) const {
  const int64_t first = index * micro_tokens_;
  const auto part = [&](Row row) { return tokens_.Rows(row, 1).Elements(first, micro_tokens_); };
  return {.ids = part(kIds),
          .learning_ids = part(kLearningIds),
          .targets = part(kTargets),
          .order = part(kOrder),
          .losses = losses_.Elements(first, micro_tokens_),
          .gradient_scale = gradient_scale_,
          .documents = {.offsets = documents_ ? documents_.Rows(index, 1) : Tensor()}};
}

double Batches::LossSum() const {
  const std::span<float> losses = HostValues<float>(host_losses_);
  return std::accumulate(losses.begin(), losses.end(), 0.0);
}

void Batches::AddSampleLosses(google::protobuf::RepeatedField<float>& losses) const {
  const std::span<int32_t> targets = HostRow(kTargets);
  for (int64_t i = 0; i < Overlap(share_, {0, kMostSamplesExplained}).count; ++i) {
    const std::span<float> own = HostValues<float>(host_losses_).subspan(i * length_, length_);
    const int64_t supervised =
        length_ - std::ranges::count(targets.subspan(i * length_, length_), -1);
    const double sum = std::accumulate(own.begin(), own.end(), 0.0);
    losses.Add(supervised > 0 ? static_cast<float>(sum / supervised) : NAN);
  }
}

}  // namespace lockstep
