// Which document a token belongs to, and its position there, for all back ends.
#pragma once

#include <cstdint>

#include "kernels/ops.h"

namespace lockstep {

// The offsets are in device memory, so only kernels may call Start, Length and Of. The methods are
// constexpr because that lets CUDA kernels call them.
class Positions {
 public:
  Positions(const op::Documents& documents, int64_t tokens, int64_t sequence_length)
      : offsets_(static_cast<const int32_t*>(documents.offsets.data())),
        documents_(offsets_ != nullptr ? documents.offsets.size() - 1 : tokens / sequence_length),
        sequence_length_(sequence_length) {}

  constexpr int64_t documents() const { return documents_; }

  // Returns the first token of a document. Start(documents()) is the number of tokens.
  constexpr int64_t Start(int64_t document) const {
    return offsets_ != nullptr ? offsets_[document] : document * sequence_length_;
  }
  constexpr int64_t Length(int64_t document) const { return Start(document + 1) - Start(document); }

  // Returns the position of `token`: how many tokens of its document come before it.
  constexpr int64_t Of(int64_t token) const {
    if (offsets_ == nullptr) return token % sequence_length_;
    int64_t at_or_before = 0;
    int64_t after = documents_;
    while (after - at_or_before > 1) {
      const int64_t middle = (at_or_before + after) / 2;
      if (offsets_[middle] <= token) {
        at_or_before = middle;
      } else {
        after = middle;
      }
    }
    return token - offsets_[at_or_before];
  }

 private:
  const int32_t* offsets_;
  int64_t documents_;
  int64_t sequence_length_;
};

}  // namespace lockstep
