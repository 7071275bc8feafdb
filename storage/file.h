// Local files that are not checkpoints: the job file, data, keys and reports. Checkpoints go
// through storage/storage.h.
#pragma once

#include <cstdint>
#include <filesystem>
#include <span>
#include <string>
#include <string_view>
#include <utility>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "storage/storage.h"

namespace lockstep {

// Owns a file descriptor, or holds -1.
class Descriptor {
 public:
  explicit Descriptor(int fd = -1) : fd_(fd) {}
  Descriptor(Descriptor&& other) noexcept : fd_(std::exchange(other.fd_, -1)) {}
  Descriptor& operator=(Descriptor&& other) noexcept {
    std::swap(fd_, other.fd_);
    return *this;
  }
  ~Descriptor();

  int get() const { return fd_; }

 private:
  int fd_;
};

// A regular file, open for reading. Reads are thread-safe. They copy rather than map, so a file
// that is cut while in use gives an error, and its pages do not count as the process's memory.
class InputFile final : public ObjectReader {
 public:
  // A path that is missing, forbidden or not a regular file is bad input. A failure of the disk or
  // the mount is not: see storage/file_error.h.
  static absl::StatusOr<InputFile> Open(const std::filesystem::path& path);

  const std::filesystem::path& path() const override { return path_; }
  int64_t size() const override { return size_; }
  absl::Status Read(int64_t offset, std::span<char> out) const override;

  // The file keeps ownership of the descriptor.
  int descriptor() const { return fd_.get(); }

 private:
  InputFile(std::filesystem::path path, Descriptor fd, int64_t size)
      : path_(std::move(path)), fd_(std::move(fd)), size_(size) {}

  std::filesystem::path path_;
  Descriptor fd_;
  int64_t size_;
};

// Reads a whole file. One that is larger than `max_bytes` is bad input.
absl::StatusOr<std::string> ReadFile(const std::filesystem::path& path, int64_t max_bytes);

// Replaces a file, so that a crash leaves the old contents or the new. Its folder must exist.
absl::Status WriteFileAtomically(const std::filesystem::path& path, std::string_view contents);

// Creates a folder and any missing ones above it, durably.
absl::Status CreateFolders(const std::filesystem::path& path);

// Returns "NFS" or "SMB" if the path is on such a mount, and otherwise nothing.
std::string_view NetworkFileSystemOf(const std::filesystem::path& path);

}  // namespace lockstep
