// A file that is read through a mapping, without its pages piling up in the process's memory.
#pragma once

#include <memory>

#include "storage/file.h"

namespace lockstep {

// Reads are thread-safe.
class MappedFile {
 public:
  static absl::StatusOr<MappedFile> Open(const std::filesystem::path& path);

  int64_t size() const { return file_.size(); }

  // Fills all of `out`, or fails. The pages stay in the system's cache, for every rank on the host.
  absl::Status Read(int64_t offset, std::span<char> out) const;
  const InputFile& file() const { return file_; }

 private:
  MappedFile(InputFile file, std::shared_ptr<char> bytes)
      : file_(std::move(file)), bytes_(std::move(bytes)) {}

  InputFile file_;
  // The mapping. It is null if the address space or the file system allows none.
  std::shared_ptr<char> bytes_;
};

}  // namespace lockstep
