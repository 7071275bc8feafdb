// Reading files, and writing them so that a crash leaves either all of a file or none of it.
#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <span>
#include <string>
#include <string_view>
#include <utility>

#include "absl/status/status.h"
#include "absl/status/statusor.h"

namespace lockstep {

// Owns a file descriptor.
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
class InputFile {
 public:
  // A path that is missing, unreadable or not a regular file is bad input.
  static absl::StatusOr<InputFile> Open(const std::filesystem::path& path);

  const std::filesystem::path& path() const { return path_; }
  int64_t size() const { return size_; }

  int descriptor() const { return fd_.get(); }

  // Fills all of `out`, or fails.
  absl::Status Read(int64_t offset, std::span<char> out) const;

 private:
  InputFile(std::filesystem::path path, Descriptor fd, int64_t size)
      : path_(std::move(path)), fd_(std::move(fd)), size_(size) {}

  std::filesystem::path path_;
  Descriptor fd_;
  int64_t size_;
};

// A file that appears under its name only on Commit(): write, sync, rename, sync the folder.
class OutputFile {
 public:
  static absl::StatusOr<OutputFile> Create(const std::filesystem::path& path);

  OutputFile(OutputFile&&) = default;
  OutputFile& operator=(OutputFile&&) = delete;
  ~OutputFile();  // Removes what was written, unless it was committed.

  absl::Status Append(std::string_view bytes);
  absl::Status Commit();

  int64_t size() const { return size_; }
  uint32_t crc32c() const { return crc32c_; }

 private:
  OutputFile(std::filesystem::path path, Descriptor fd)
      : path_(std::move(path)), fd_(std::move(fd)) {}

  std::filesystem::path path_;
  Descriptor fd_;
  int64_t size_ = 0;
  uint32_t crc32c_ = 0;
};

// Reads a whole file. One that is larger than `max_bytes` is bad input.
absl::StatusOr<std::string> ReadFile(const std::filesystem::path& path, int64_t max_bytes);

absl::Status WriteFileAtomically(const std::filesystem::path& path, std::string_view contents);

// Creates a folder and any missing ones above it, durably.
absl::Status CreateFolders(const std::filesystem::path& path);

// `inspect` also sees the file, a mebibyte at a time, and may end the reading.
using ChunkInspector = std::function<absl::Status(int64_t offset, std::string_view bytes)>;
absl::StatusOr<uint32_t> Crc32cOf(const InputFile& file, const ChunkInspector& inspect = {});

}  // namespace lockstep
