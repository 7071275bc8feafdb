// A rank's share of each step's batch, on its way to the device, and its losses on their way back.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "data/corpus.h"
#include "data/sample_order.h"
#include "job/layout.h"
#include "models/layers/pass.h"
#include "worker/state/memory_plan.h"

namespace lockstep {

class Batches {
 public:
  // Validation takes each sample once, in order, and fills its last batch with unsupervised tokens.
  enum class Kind : uint8_t { kTraining, kValidation };

  Batches(const v1::ResolvedJob& job, Kind kind, Axis data, MemoryPlan& plan);

  // Opens the data files, and fails if they have changed since the job was resolved.
  absl::Status Open(const v1::ResolvedJob& job);

  // Reads the rank's samples of a batch, and queues their upload. Which samples they are depends
  // only on the batch's number and the job, so a recovery has no position to restore. The stream
  // must have finished the step before. For `rotation`, see v1::StepOrder.
  absl::Status Load(int64_t batch, int rotation, double loss_scale, Stream& stream);

  int micro_batches() const { return micro_batches_; }
  MicroBatch At(int index) const;

  // The losses can be read once the stream has finished this.
  void QueueLossDownload(Stream& stream) const { stream.Run(op::Copy{losses_, host_losses_}); }
  double LossSum() const;
  // Adds the mean loss of each of the rank's samples, as v1::Vote has them.
  void AddSampleLosses(google::protobuf::RepeatedField<float>& losses) const;
  // How many of this rank's tokens count in the loss.
  int64_t supervised() const { return supervised_; }

  // The number of batches in one epoch.
  int64_t count() const { return (samples_ + global_ - 1) / global_; }

 private:
  enum Row : uint8_t { kIds, kLearningIds, kTargets, kOrder, kRows };

  const DataFiles& FilesOf(const v1::ResolvedJob& job) const {
    return kind_ == Kind::kTraining ? job.train_files() : job.validation_files();
  }
  // Writes op::EmbeddingBackward's `order`.
  void SortById(std::span<const int32_t> ids, std::span<int32_t> order);
  // Counts over the whole global batch.
  absl::StatusOr<int64_t> CountSupervised(int64_t batch);
  absl::Status ReadMask(int64_t first);  // Into `mask_`.

  const Kind kind_;
  const absl::Duration patience_;
  Corpus corpus_;
  const int32_t padding_token_;
  const int64_t length_;
  const int64_t global_;
  const int64_t micro_tokens_;
  const int micro_batches_;
  const Axis data_;
  // Of the global batch's samples. In a run that has shrunk, it may not fill the micro-batches.
  Range share_;
  const int64_t samples_;
  const SampleOrder order_;
  int64_t supervised_ = 0;
  float gradient_scale_ = 0;

  std::vector<int32_t> sample_;
  std::vector<uint8_t> mask_;
  std::vector<int32_t> next_of_id_;  // Where in the order the next token with each id goes.
  Tensor host_tokens_, tokens_;      // [kRows, this rank's tokens]
  Tensor host_losses_, losses_;
};

}  // namespace lockstep
