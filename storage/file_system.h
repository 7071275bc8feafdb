// The system calls that FileStorage is built on. They are an interface so that tests can run the
// real protocol for durable writes over a file system that fails, hangs and crashes.
#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "storage/storage.h"

namespace lockstep {

// A file that is open for writing. Destruction closes it, and does not sync it.
class WritableFile {
 public:
  virtual ~WritableFile() = default;

  virtual absl::Status Write(std::string_view bytes) = 0;

  // Makes the file's bytes durable. Its name is durable only once its folder is synced.
  virtual absl::Status Sync() = 0;
};

struct FileInfo {
  int64_t size = 0;
  bool is_folder = false;
  bool is_link = false;  // If true, the other fields describe the link's target.
};

// As in POSIX, a crash may undo any change that was not synced, whatever order the changes were
// made in. A FileSystem is thread-safe. Every error names its path and has a class.
class FileSystem {
 public:
  virtual ~FileSystem() = default;

  virtual absl::StatusOr<std::unique_ptr<ObjectReader>> Open(const std::filesystem::path& path) = 0;

  // Creates a file, or empties the one that is there. Its folder must exist.
  virtual absl::StatusOr<std::unique_ptr<WritableFile>> Create(
      const std::filesystem::path& path) = 0;

  // Replaces any file at `to`, atomically.
  virtual absl::Status Rename(const std::filesystem::path& from,
                              const std::filesystem::path& to) = 0;

  // Also succeeds if the folder is there already, since several ranks race to make it.
  virtual absl::Status MakeFolder(const std::filesystem::path& folder) = 0;

  // Makes durable every creation, rename and removal directly in the folder.
  virtual absl::Status SyncFolder(const std::filesystem::path& folder) = 0;

  // Returns the names in a folder, in no particular order. A missing folder is an error.
  virtual absl::StatusOr<std::vector<std::string>> List(const std::filesystem::path& folder) = 0;

  // Returns nullopt if there is nothing at the path.
  virtual absl::StatusOr<std::optional<FileInfo>> Stat(const std::filesystem::path& path) = 0;

  // Removes a file, a link or an empty folder. Also succeeds if there is nothing at the path.
  virtual absl::Status Remove(const std::filesystem::path& path) = 0;
};

}  // namespace lockstep
