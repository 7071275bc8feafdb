// A rank's share of each step's batch, on its way to the device, and its losses on their way back.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "data/corpus.h"
#include "data/sampler.h"
#include "job/layout.h"
#include "models/layers/pass.h"
#include "worker/state/memory_plan.h"

namespace lockstep {

class Batches {
 public:
  Batches(const v1::ResolvedJob& job, Split split, Axis data, MemoryPlan& plan);

  // Returns the size of a micro-batch's list of documents, as Workload has it.
  static int64_t DocumentsOf(const v1::ResolvedJob& job);

  // Opens the data files, and fails if they have changed since the job was resolved.
  absl::Status Open(const v1::ResolvedJob& job);

  // For training, as in Sampler.
  void SetBlend(const BlendHistory& history) { sampler_.SetBlend(history); }

  // Validation takes one source at a time, and each of its samples once. It fills the last batch
  // with unsupervised tokens. Select() returns the number of batches.
  int sources() const { return sampler_.sources(); }
  int64_t Select(int source);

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

 private:
  enum Row : uint8_t { kIds, kLearningIds, kTargets, kOrder, kRows };

  std::span<int32_t> HostRow(Row row) const {
    return HostValues<int32_t>(host_tokens_.Rows(row, 1));
  }
  Sample SampleAt(int64_t drawn);
  // Writes the ids and targets of the rank's sample number `slot`, and adds to `starts_`.
  absl::Status Place(const Sample& sample, int64_t slot);
  void ListDocuments(int micro_batch);  // Empties `starts_`.
  // Writes op::EmbeddingBackward's `order`.
  void SortById(std::span<const int32_t> ids, std::span<int32_t> order);
  // Counts over the whole global batch.
  absl::StatusOr<int64_t> CountSupervised(int64_t batch);
  absl::Status ReadMask(Range piece);  // That of its targets, into `mask_`.

  const Split split_;
  const absl::Duration patience_;
  Corpus corpus_;
  Sampler sampler_;
  int source_ = 0;
  const int32_t padding_token_;
  const int64_t length_;
  const int64_t global_;
  const int64_t micro_tokens_;
  const int micro_batches_;
  const Axis data_;
  // Of the global batch's samples. In a run that has shrunk, it may not fill the micro-batches.
  Range share_;
  int64_t supervised_ = 0;
  float gradient_scale_ = 0;

  std::vector<int32_t> piece_;
  std::vector<int32_t> starts_;  // Of the documents in the micro-batch that is being read.
  std::vector<uint8_t> mask_;
  std::vector<int32_t> next_of_id_;  // Where in the order the next token with each id goes.
  Tensor host_tokens_, tokens_;      // [kRows, this rank's tokens]
  Tensor host_losses_, losses_;
  Tensor host_documents_, documents_;  // A row of op::Documents' offsets for each micro-batch.
};

}  // namespace lockstep
