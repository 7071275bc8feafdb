#include "checkpoint/tensor_store.h"

#include <algorithm>

#include "base/error.h"
#include "base/status_macros.h"

namespace lockstep {

void TensorStore::Add(const std::string& name, int64_t row, int64_t col,
                      const std::filesystem::path& file, const safetensors::Entry& entry) {
  const Box box = {{row, entry.shape.size() == 2 ? entry.shape[0] : 1}, {col, entry.shape.back()}};
  pieces_.emplace(name, Stored{box, file, entry.dtype, entry.offset});
}

void TensorStore::Rename(const std::string& from, const std::string& to) {
  while (auto piece = pieces_.extract(from)) pieces_.emplace(to, std::move(piece.mapped()));
}

absl::Status TensorStore::Read(const std::string& name, const Box& box, float* out,
                               int64_t stride) const {
  int64_t found = 0;
  std::string bytes;
  for (auto [next, end] = pieces_.equal_range(name); next != end; ++next) {
    const Stored& piece = next->second;
    const Box part = {Overlap(box.rows, piece.box.rows), Overlap(box.cols, piece.box.cols)};
    if (part.size() == 0) continue;
    ASSIGN_OR_RETURN(const std::unique_ptr<ObjectReader> file, OpenExpected(*storage_, piece.file));
    const int64_t element_bytes = safetensors::FloatBytes(piece.dtype);
    if (piece.offset + piece.box.size() * element_bytes > file->size())
      return CorruptionError(piece.file.string(), ": is damaged: it now ends inside ", name, ".");
    // Whole rows that follow each other, in the file and in `out`, take one read.
    const int64_t run =
        part.cols.count == piece.box.cols.count && part.cols.count == stride ? part.rows.count : 1;
    bytes.resize(run * part.cols.count * element_bytes);
    for (int64_t row = part.rows.first; row < part.rows.first + part.rows.count; row += run) {
      const int64_t stored = (row - piece.box.rows.first) * piece.box.cols.count + part.cols.first -
                             piece.box.cols.first;
      RETURN_IF_ERROR(file->Read(piece.offset + stored * element_bytes, bytes));
      float* to = out + (row - box.rows.first) * stride + (part.cols.first - box.cols.first);
      safetensors::Decode(piece.dtype, bytes, std::span(to, run * part.cols.count));
    }
    found += part.size();
  }
  if (found != box.size())
    return CorruptionError("the stored pieces of ", name, " do not make up the whole tensor");
  return absl::OkStatus();
}

}  // namespace lockstep
