#include "checkpoint/tensor_store.h"

#include <algorithm>

#include "base/error.h"
#include "base/status_macros.h"

namespace lockstep {
namespace {

constexpr size_t kMostOpenFiles = 16;
constexpr int64_t kReadBytes = 4 << 20;

}  // namespace

void TensorStore::Add(const std::string& name, int64_t row, int64_t col,
                      const std::filesystem::path& file, const safetensors::Entry& entry) {
  const Box box = {{row, entry.shape.size() == 2 ? entry.shape[0] : 1}, {col, entry.shape.back()}};
  pieces_.emplace(name, Stored{box, file, entry.dtype, entry.offset});
}

void TensorStore::Rename(const std::string& from, const std::string& to) {
  while (auto piece = pieces_.extract(from)) pieces_.emplace(to, std::move(piece.mapped()));
}

absl::StatusOr<std::shared_ptr<const ObjectReader>> TensorStore::Open(
    const std::filesystem::path& file) const {
  const MutexLock lock(open_->mutex);
  auto& recent = open_->recent;
  if (const auto found = std::ranges::find(recent, file, &ObjectReader::path);
      found != recent.end()) {
    recent.splice(recent.begin(), recent, found);
  } else {
    ASSIGN_OR_RETURN(std::unique_ptr<ObjectReader> opened, opener_(file));
    recent.push_front(std::move(opened));
    if (recent.size() > kMostOpenFiles) recent.pop_back();
  }
  return recent.front();
}

absl::Status TensorStore::Read(const std::string& name, const Box& box, float* out,
                               int64_t stride) const {
  int64_t found = 0;
  std::string bytes;
  for (auto [next, end] = pieces_.equal_range(name); next != end; ++next) {
    const Stored& piece = next->second;
    const Box part = {Overlap(box.rows, piece.box.rows), Overlap(box.cols, piece.box.cols)};
    if (part.size() == 0) continue;
    ASSIGN_OR_RETURN(const std::shared_ptr<const ObjectReader> file, Open(piece.file));
    const int64_t element_bytes = safetensors::FloatBytes(piece.dtype);
    if (piece.offset + piece.box.size() * element_bytes > file->size())
      return CorruptionError(piece.file.string(), ": is damaged: it now ends inside ", name, ".");
    // One read takes many rows, with the columns between them, since a read may be a request.
    const int64_t row_bytes = piece.box.cols.count * element_bytes;
    const int64_t wanted_bytes = part.cols.count * element_bytes;
    const int64_t rows_end = part.rows.first + part.rows.count;
    for (int64_t row = part.rows.first; row < rows_end;) {
      const int64_t rows = std::clamp<int64_t>(kReadBytes / row_bytes, 1, rows_end - row);
      bytes.resize((rows - 1) * row_bytes + wanted_bytes);
      RETURN_IF_ERROR(file->Read(piece.offset + (row - piece.box.rows.first) * row_bytes +
                                     (part.cols.first - piece.box.cols.first) * element_bytes,
                                 bytes));
      for (int64_t i = 0; i < rows; ++i, ++row) {
        float* to = out + (row - box.rows.first) * stride + (part.cols.first - box.cols.first);
        safetensors::Decode(piece.dtype,
                            std::string_view(bytes).substr(i * row_bytes, wanted_bytes),
                            std::span(to, part.cols.count));
      }
    }
    found += part.size();
  }
  if (found != box.size())
    return CorruptionError("the stored pieces of ", name, " do not make up the whole tensor");
  return absl::OkStatus();
}

}  // namespace lockstep
