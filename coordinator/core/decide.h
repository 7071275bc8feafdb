// Pure functions from the votes of all ranks to the decision on a step.
#pragma once

#include <cstdint>
#include <span>
#include <string>

#include "coordinator/core/scaler.h"
#include "proto/record.pb.h"

namespace lockstep {

// The sums over all votes. They are added in rank order, so the order of arrival changes no bit.
struct Tally {
  explicit Tally(std::span<const v1::Vote> votes);

  double loss() const;  // The mean over the supervised tokens, or NaN if there are none.
  double grad_norm() const;
  v1::SkipReason Reason() const;  // SKIP_REASON_NONE if the step can be applied.

  double loss_sum = 0;
  int64_t tokens = 0;
  double squared_norm = 0;
  bool bad_before_reduction = false;
  bool bad_after_reduction = false;
};

// Returns why a vote cannot count, or an empty string if it can. `open` is the order of the open
// round, and null if there is none.
std::string ReasonToRefuseVote(const v1::Vote& vote, const v1::StepOrder* open);

// Returns the learning rate of an update, in a job of `steps` steps. Updates count from 1, and a
// skipped step is not an update.
double LearningRate(const v1::OptimizerSpec& optimizer, int64_t update, int64_t steps);

// Returns the row to pass as `previous` for step 1.
v1::StepRecord BeforeFirstStep(const Scaler& scaler);

// Decides whether the step after `previous` is applied or skipped, and returns its row. Requires
// one vote from each rank, in rank order. The row has no `seconds`, and its decision has no orders.
v1::StepRecord Decide(const v1::JobSpec& spec, const Scaler& scaler, const v1::StepRecord& previous,
                      std::span<const v1::Vote> votes);

// Adds the five tensors with the largest gradient norms to `step`. `tensors` has the name of each
// tensor id.
void AddLargestNorms(std::span<const v1::Vote> votes, std::span<const std::string> tensors,
                     v1::StepRecord& step);

// Adds the loss of each source to a validation, if the job has several.
void AddSourceLosses(const v1::ResolvedJob& job, std::span<const v1::Vote> votes,
                     v1::Validation& validation);

// Compares the checksums in the votes of an audit. Returns a sentence about the first tensor whose
// copies differ, which names the minority of ranks first, or an empty string if all agree.
std::string DescribeDifferingCopies(std::span<const v1::Vote> votes,
                                    std::span<const std::string> tensors);

// Returns, for example, "gradient_overflow, first seen on rank 1 in transformer.wte.weight".
std::string DescribeSkip(const v1::StepRecord& step);

}  // namespace lockstep
