// The rows of a source, each made to fit in a sample.
#pragma once

#include <cstdint>
#include <vector>

#include "absl/status/statusor.h"
#include "data/source.h"

namespace lockstep {

struct Rows {
  std::vector<Range> pieces;  // As in Sample.
  int64_t count = 0;          // A row that goes on in other samples has several pieces.
  int64_t cut = 0;
  int64_t tokens_cut = 0;
  int64_t cut_before_answer = 0;  // The rows that have lost every supervised token so.
};

// A row is a document in a file's index. A file with no index is one row.
absl::StatusOr<Rows> ReadRows(const SourcePlan& plan);

}  // namespace lockstep
