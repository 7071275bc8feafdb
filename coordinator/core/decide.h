// From all ranks' votes to the verdict on a step.
#pragma once

#include <cstdint>
#include <span>
#include <string>

#include "coordinator/core/scaler.h"
#include "proto/record.pb.h"

namespace lockstep {

// Why a vote cannot count, or nothing. `open` may be null.
std::string FaultIn(const v1::Vote& vote, const v1::StepOrder* open);

// The rate of update number `update`, which counts from 1 and leaves out skipped steps.
double LearningRate(const v1::OptimizerSpec& optimizer, int64_t update, int64_t steps);

// What stands in for the row before step 1.
v1::StepRecord BeforeFirstStep(const Scaler& scaler);

// Decides the step after `previous`, from one vote for each rank, in rank order. Sets neither
// `seconds` nor the decision's orders.
v1::StepRecord Decide(const v1::JobSpec& spec, const Scaler& scaler, const v1::StepRecord& previous,
                      std::span<const v1::Vote> votes);

// For these two, `tensors` are the model's names, by id.
void AddLargest(std::span<const v1::Vote> votes, std::span<const std::string> tensors,
                v1::StepRecord& step);
// The first tensor whose digests differ, with the fewer ranks first. Empty if there is none.
std::string DescribeDifferingCopies(std::span<const v1::Vote> votes,
                                    std::span<const std::string> tensors);

// "gradient_overflow, first seen on rank 1 in transformer.wte.weight"
std::string DescribeSkip(const v1::StepRecord& step);

}  // namespace lockstep
