// The .idx file of a Megatron dataset, which says where in the .bin each document lies.
#pragma once

#include <cstdint>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "job/layout.h"
#include "storage/file.h"

namespace lockstep {

struct MegatronIndex {
  int token_bytes = 0;
  int64_t sequences = 0;
  int64_t bounds = 0;  // Of documents, each of which is a run of sequences. There is one more.

  static absl::StatusOr<MegatronIndex> ReadHeader(const InputFile& file);

  // These two check that the sequences lie end to end.
  absl::StatusOr<int64_t> CountTokens(const InputFile& file) const;
  absl::Status ForEachDocument(const InputFile& file,
                               absl::FunctionRef<void(Range tokens)> visit) const;
};

}  // namespace lockstep
