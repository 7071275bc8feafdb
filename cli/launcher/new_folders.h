// Folders that are made for some work, and that do not outlast it if it leaves them empty.
#pragma once

#include <unistd.h>

#include <filesystem>
#include <vector>

#include "base/error.h"
#include "storage/file.h"

namespace lockstep {

class NewFolders {
 public:
  NewFolders() = default;
  NewFolders(const NewFolders&) = delete;
  NewFolders& operator=(const NewFolders&) = delete;
  ~NewFolders() {
    for (const std::filesystem::path& folder : made_) rmdir(folder.c_str());
  }

  absl::Status Create(const std::filesystem::path& path) {
    std::error_code ignored;
    for (std::filesystem::path folder = path;
         folder.has_relative_path() &&
         !std::filesystem::exists(std::filesystem::symlink_status(folder, ignored));
         folder = folder.parent_path())
      made_.push_back(folder);
    const absl::Status created = CreateFolders(path);
    return created.ok() ? created : BadInput(created.message(), ". Name another folder.");
  }

 private:
  std::vector<std::filesystem::path> made_;  // The innermost is first.
};

}  // namespace lockstep
