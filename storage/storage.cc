#include "storage/storage.h"

#include <algorithm>

#include "base/error.h"
#include "base/status_macros.h"
#include "storage/crc32c.h"

namespace lockstep {

namespace fs = std::filesystem;

absl::Status ObjectWriter::Append(std::string_view bytes) {
  RETURN_IF_ERROR(failure_);
  crc32c_ = ExtendCrc(crc32c_, bytes);
  size_ += std::ssize(bytes);
  failure_ = DoAppend(bytes);
  return failure_;
}

absl::Status ObjectWriter::Commit() {
  RETURN_IF_ERROR(failure_);
  failure_ = DoCommit();
  return failure_;
}

absl::StatusOr<bool> Storage::Exists(const fs::path& path) {
  ASSIGN_OR_RETURN(const std::optional<int64_t> size, Size(path));
  return size.has_value();
}

absl::StatusOr<std::unique_ptr<ObjectReader>> OpenExpected(Storage& storage, const fs::path& path) {
  absl::StatusOr<std::unique_ptr<ObjectReader>> object = storage.Open(path);
  if (ClassOf(object.status()) != ErrorClass::kJob) return object;
  // Either the object has gone, or this process may not read it. Only the first is damage.
  const absl::StatusOr<bool> exists = storage.Exists(path);
  if (exists.ok() && !*exists) return CorruptionError(object.status().message());
  if (ClassOf(exists.status()) == ErrorClass::kPassing) return exists.status();
  return HostError(object.status().message());
}

absl::Status WriteObject(Storage& storage, const fs::path& path, std::string_view contents) {
  ASSIGN_OR_RETURN(const std::unique_ptr<ObjectWriter> object, storage.Create(path));
  RETURN_IF_ERROR(object->Append(contents));
  return object->Commit();
}

absl::StatusOr<std::string> ReadAll(const ObjectReader& object, int64_t max_bytes) {
  if (object.size() > max_bytes) {
    return BadInput(object.path().string(), ": has ", object.size(), " bytes, and the limit is ",
                    max_bytes, ". Check that it is the right file.");
  }
  std::string contents(object.size(), '\0');
  RETURN_IF_ERROR(object.Read(0, contents));
  return contents;
}

absl::StatusOr<uint32_t> Crc32cOf(const ObjectReader& object, const ChunkInspector& inspect) {
  constexpr int64_t kChunkBytes = 1 << 20;
  std::string chunk;
  uint32_t crc = 0;
  for (int64_t offset = 0; offset < object.size(); offset += kChunkBytes) {
    chunk.resize(std::min(kChunkBytes, object.size() - offset));
    RETURN_IF_ERROR(object.Read(offset, chunk));
    if (inspect) RETURN_IF_ERROR(inspect(offset, chunk));
    crc = ExtendCrc(crc, chunk);
  }
  return crc;
}

}  // namespace lockstep
