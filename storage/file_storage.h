// Storage on a file system, where each object is a file.
#pragma once

#include <filesystem>
#include <memory>

#include "storage/file_system.h"
#include "storage/storage.h"

namespace lockstep {

// An object is written as NAME.partial. Its commit syncs that file, renames it to NAME and syncs
// the folder, so that a crash leaves either all of the object or none of it.
class FileStorage final : public Storage {
 public:
  // `files` must outlive the storage.
  explicit FileStorage(FileSystem& files) : files_(files) {}

  absl::StatusOr<std::unique_ptr<ObjectReader>> Open(const std::filesystem::path& path) override;
  absl::StatusOr<std::unique_ptr<ObjectWriter>> Create(const std::filesystem::path& path) override;
  absl::StatusOr<std::optional<int64_t>> Size(const std::filesystem::path& path) override;
  absl::StatusOr<std::vector<std::string>> List(const std::filesystem::path& folder) override;
  absl::Status Remove(const std::filesystem::path& path) override;
  absl::Status RemoveFolder(const std::filesystem::path& folder) override;

  // Is like Create(), but fails if the folder is missing.
  absl::StatusOr<std::unique_ptr<ObjectWriter>> CreateInExistingFolder(
      const std::filesystem::path& path);

  // Creates a folder and any missing ones above it, durably.
  absl::Status CreateFolders(const std::filesystem::path& folder);

 private:
  FileSystem& files_;
};

}  // namespace lockstep
