#include "data/megatron_index.h"

#include <vector>

#include "base/error.h"
#include "data/file_bytes.h"

namespace lockstep {
namespace {

constexpr int64_t kHeaderBytes = 34;

// One of the file's three arrays, which is read a part at a time, from front to back.
template <typename T>
class Column {
 public:
  Column(const InputFile& file, int64_t offset, int64_t size)
      : file_(file), offset_(offset), size_(size) {}

  absl::StatusOr<T> At(int64_t index) {
    constexpr int64_t kAtOnce = 1 << 16, kWidth = sizeof(T);
    if (index >= first_ + std::ssize(bytes_) / kWidth) {
      first_ = index;
      bytes_.resize(kWidth * std::min(kAtOnce, size_ - first_));
      RETURN_IF_ERROR(file_.Read(offset_ + kWidth * first_, bytes_));
    }
    return ValueAt<T>(bytes_, kWidth * (index - first_));
  }

 private:
  const InputFile& file_;
  const int64_t offset_, size_;
  int64_t first_ = 0;
  std::string bytes_;
};

// Walks over the sequences.
class Cursor {
 public:
  Cursor(const InputFile& file, const MegatronIndex& index)
      : file_(file),
        token_bytes_(index.token_bytes),
        lengths_(file, kHeaderBytes, index.sequences),
        offsets_(file, kHeaderBytes + 4 * index.sequences, index.sequences) {}

  int64_t sequence() const { return sequence_; }
  int64_t token() const { return token_; }

  absl::Status MoveTo(int64_t sequence) {
    for (; sequence_ < sequence; ++sequence_) {
      ASSIGN_OR_RETURN(const int32_t length, lengths_.At(sequence_));
      ASSIGN_OR_RETURN(const int64_t offset, offsets_.At(sequence_));
      if (length < 0 || token_ >> 60 != 0 || offset != token_ * token_bytes_)
        return BadInput(file_.path().string(), ": is damaged: sequence ", sequence_,
                        " does not follow the one before", kPrepareAgain);
      token_ += length;
    }
    return absl::OkStatus();
  }

 private:
  const InputFile& file_;
  const int token_bytes_;
  Column<int32_t> lengths_;
  Column<int64_t> offsets_;
  int64_t sequence_ = 0, token_ = 0;
};

}  // namespace

absl::StatusOr<MegatronIndex> MegatronIndex::ReadHeader(const InputFile& file) {
  const std::string path = file.path();
  ASSIGN_OR_RETURN(const std::string header, StartOf(file, kHeaderBytes));
  if (std::ssize(header) < kHeaderBytes || !header.starts_with(std::string_view("MMIDIDX\0\0", 9)))
    return BadInput(path, ": is cut short, or is not a Megatron index", kPrepareAgain);
  if (ValueAt<uint64_t>(header, 9) != 1)
    return BadInput(path, ": has version ", ValueAt<uint64_t>(header, 9), ", and only 1 is known",
                    kPrepareAgain);
  const int type = ValueAt<uint8_t>(header, 17);
  if (type != 8 && type != 4)
    return BadInput(path, ": has tokens of type ", type,
                    ". Build it with uint16 (8) or int32 (4).");
  const auto sequences = ValueAt<uint64_t>(header, 18), bounds = ValueAt<uint64_t>(header, 26);
  const auto size = static_cast<uint64_t>(file.size());
  if (sequences > size || bounds > size || kHeaderBytes + 12 * sequences + 8 * bounds != size) {
    return BadInput(path, ": is damaged: its ", size, " bytes are not what ", sequences,
                    " sequences in ", bounds, " document bounds take", kPrepareAgain);
  }
  return MegatronIndex{.token_bytes = type == 8 ? 2 : 4,
                       .sequences = static_cast<int64_t>(sequences),
                       .bounds = static_cast<int64_t>(bounds)};
}

absl::StatusOr<int64_t> MegatronIndex::CountTokens(const InputFile& file) const {
  Cursor cursor(file, *this);
  RETURN_IF_ERROR(cursor.MoveTo(sequences));
  return cursor.token();
}

absl::Status MegatronIndex::ForEachDocument(const InputFile& file,
                                            absl::FunctionRef<void(Range)> visit) const {
  Cursor cursor(file, *this);
  Column<int64_t> ends(file, kHeaderBytes + 12 * sequences, bounds);
  // Any sequences after the last bound are one more document.
  for (int64_t bound = 0; bound <= bounds; ++bound) {
    int64_t end = sequences;
    if (bound < bounds) {
      ASSIGN_OR_RETURN(end, ends.At(bound));
    }
    if (end < cursor.sequence() || end > sequences)
      return BadInput(file.path().string(), ": is damaged: document bound ", bound,
                      " is out of order", kPrepareAgain);
    const int64_t first = cursor.token();
    RETURN_IF_ERROR(cursor.MoveTo(end));
    if (cursor.token() > first) visit({first, cursor.token() - first});
  }
  return absl::OkStatus();
}

}  // namespace lockstep
