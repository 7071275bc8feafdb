// Where checkpoints are kept. The interface asks only for what an object store such as S3 offers:
// whole objects that appear at once, ranged reads, listing and removal. It has no rename.
#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"

namespace lockstep {

// A stored object that is open for reading. It is thread-safe.
class ObjectReader {
 public:
  virtual ~ObjectReader() = default;

  virtual const std::filesystem::path& path() const = 0;

  // The size in bytes that the object had when it was opened.
  virtual int64_t size() const = 0;

  // Fills all of `out` with the bytes from `offset` on, or fails. A failed read says nothing about
  // the stored bytes, so its class is never kCorruption or kJob.
  virtual absl::Status Read(int64_t offset, std::span<char> out) const = 0;
};

// An object that is being written, from start to end. No reader sees it before Commit(), and to
// destroy the writer before then discards it. One thread uses a writer at a time.
class ObjectWriter {
 public:
  virtual ~ObjectWriter() = default;

  // After one failure every later call fails too, so an object with a gap is never committed.
  absl::Status Append(std::string_view bytes);

  // Puts the object in the place of any other at its path. On success it survives a crash. After a
  // failure the path holds either the old object or the whole new one. Call this once, and last.
  absl::Status Commit();

  // The size and the CRC-32C of all that has been appended.
  int64_t size() const { return size_; }
  uint32_t crc32c() const { return crc32c_; }

 private:
  virtual absl::Status DoAppend(std::string_view bytes) = 0;
  virtual absl::Status DoCommit() = 0;

  absl::Status failure_;
  int64_t size_ = 0;
  uint32_t crc32c_ = 0;
};

// A path here is only a name with slashes in it, and a folder is what comes before a slash. Pass
// such paths to a Storage and never to the operating system.
//
// A Storage is thread-safe, and outlives its readers and writers. Any call may block for as long
// as the storage hangs. Every error names its path and has a class (base/error.h).
class Storage {
 public:
  virtual ~Storage() = default;

  // A path that holds no object, or that may not be read, is an error of class kJob.
  virtual absl::StatusOr<std::unique_ptr<ObjectReader>> Open(const std::filesystem::path& path) = 0;

  // The folder need not exist yet. A path has at most one writer at a time.
  virtual absl::StatusOr<std::unique_ptr<ObjectWriter>> Create(
      const std::filesystem::path& path) = 0;

  // Returns nullopt if the storage answers that the path holds no object. A folder is not one.
  virtual absl::StatusOr<std::optional<int64_t>> Size(const std::filesystem::path& path) = 0;

  // Returns the sorted names of the objects and folders directly in `folder`. A folder that does
  // not exist is empty.
  virtual absl::StatusOr<std::vector<std::string>> List(const std::filesystem::path& folder) = 0;

  // Removes one object, if it exists. On success no crash brings it back.
  virtual absl::Status Remove(const std::filesystem::path& path) = 0;

  // Removes a folder, if it exists, with all that is in it and any unfinished writes. A failure or
  // a crash, even after the call returns, may leave any part of it.
  virtual absl::Status RemoveFolder(const std::filesystem::path& folder) = 0;

  absl::StatusOr<bool> Exists(const std::filesystem::path& path);
};

// Opens an object that is known to have been stored, such as a shard that a manifest lists. If the
// storage answers that it has gone, the error is corruption. No error is the job's.
absl::StatusOr<std::unique_ptr<ObjectReader>> OpenExpected(Storage& storage,
                                                           const std::filesystem::path& path);

// Creates and commits an object in one call.
absl::Status WriteObject(Storage& storage, const std::filesystem::path& path,
                         std::string_view contents);

// Reads a whole object. One that is larger than `max_bytes` is bad input.
absl::StatusOr<std::string> ReadAll(const ObjectReader& object, int64_t max_bytes);

// Is shown each chunk of an object in turn. If it returns an error, the reading ends with that.
using ChunkInspector = std::function<absl::Status(int64_t offset, std::string_view bytes)>;

// Reads a whole object, a mebibyte at a time, and returns its CRC-32C.
absl::StatusOr<uint32_t> Crc32cOf(const ObjectReader& object, const ChunkInspector& inspect = {});

}  // namespace lockstep
