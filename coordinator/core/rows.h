// What the record's rows and totals say, and how the core reads a row.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>

#include "absl/status/statusor.h"
#include "base/error.h"
#include "proto/record.pb.h"

namespace lockstep {

// Returns nothing if the history has no such step, as before an adopted checkpoint.
using StepReader = std::function<absl::StatusOr<std::optional<v1::StepRecord>>(int64_t step)>;

inline absl::Status MissingStep(int64_t step) {
  return BadInput("the record has no step ", step, ". `lockstep history` lists those that it has.");
}

// Returns as much of the row of a checkpoint's step as the next step needs.
inline v1::StepRecord RowOf(const v1::Checkpoint& checkpoint) {
  v1::StepRecord step;
  step.mutable_decision()->set_step(checkpoint.step());
  step.mutable_decision()->set_adam_count(checkpoint.adam_count());
  step.set_batch(checkpoint.batch());
  *step.mutable_scaler() = checkpoint.scaler();
  return step;
}

// A row that is older than the field `batch` had the batch of its own number.
inline int64_t BatchOf(const v1::StepRecord& row) {
  return row.batch() > 0 ? row.batch() : row.decision().step();
}

// The same in the job's own count of batches, which a fork may have changed.
inline int64_t LastBatchUsed(const v1::ResolvedJob& job, const v1::StepRecord& row) {
  return job.has_fork() && job.fork().step() == row.decision().step() ? job.fork().batch()
                                                                      : BatchOf(row);
}

// Whether the job's own data and batch size give the samples that the step had.
inline bool HasOwnSamples(const v1::ResolvedJob& job, int64_t step) {
  return !job.has_fork() || step > job.fork().foreign_step();
}

inline void AddValidation(const v1::Validation& validation, v1::StepRecord& row) {
  row.set_validation_loss(validation.loss());
  *row.mutable_validation_sources() = validation.sources();
}

inline int64_t CountOf(v1::Event::Kind kind, const v1::Totals& totals) {
  return totals.events().contains(kind) ? totals.events().at(kind) : 0;
}

inline bool IsOverflow(v1::SkipReason reason) {
  return reason == v1::SKIP_REASON_GRADIENT_OVERFLOW ||
         reason == v1::SKIP_REASON_REDUCTION_OVERFLOW;
}

}  // namespace lockstep
