// The answer to `lockstep explain`: a step's row, and the samples that its batch was made of.
#pragma once

#include "coordinator/record/record.h"
#include "proto/operator.pb.h"

namespace lockstep {

absl::StatusOr<v1::Explanation> Explain(const Record& record, const v1::ResolvedJob& job,
                                        int64_t step);

// The same for a row at hand. If the job packs rows, both read the indexes of its data.
v1::Explanation ExplainRow(const v1::StepRecord& row, const v1::ResolvedJob& job);

}  // namespace lockstep
