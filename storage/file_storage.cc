#include "storage/file_storage.h"

#include <algorithm>
#include <utility>

#include "base/status_macros.h"

namespace lockstep {
namespace {

namespace fs = std::filesystem;

constexpr char kPartialSuffix[] = ".partial";

fs::path PartialPath(const fs::path& path) { return path.string() + kPartialSuffix; }

fs::path FolderOf(const fs::path& path) {
  return path.has_parent_path() ? path.parent_path() : ".";
}

class FileWriter final : public ObjectWriter {
 public:
  FileWriter(FileSystem& files, fs::path path, std::unique_ptr<WritableFile> partial)
      : files_(files), path_(std::move(path)), partial_(std::move(partial)) {}

  ~FileWriter() override {
    // A partial file that cannot be removed only wastes space, since no reader looks at it.
    if (partial_ != nullptr) files_.Remove(PartialPath(path_)).IgnoreError();
  }

 private:
  absl::Status DoAppend(std::string_view bytes) override { return partial_->Write(bytes); }

  absl::Status DoCommit() override {
    RETURN_IF_ERROR(partial_->Sync());
    RETURN_IF_ERROR(files_.Rename(PartialPath(path_), path_));
    partial_ = nullptr;
    return files_.SyncFolder(FolderOf(path_));
  }

  FileSystem& files_;
  const fs::path path_;
  std::unique_ptr<WritableFile> partial_;  // Null once the file has its final name.
};

}  // namespace

absl::StatusOr<std::unique_ptr<ObjectReader>> FileStorage::Open(const fs::path& path) {
  return files_.Open(path);
}

absl::StatusOr<std::unique_ptr<ObjectWriter>> FileStorage::Create(const fs::path& path) {
  RETURN_IF_ERROR(CreateFolders(path.parent_path()));
  return CreateInExistingFolder(path);
}

absl::StatusOr<std::unique_ptr<ObjectWriter>> FileStorage::CreateInExistingFolder(
    const fs::path& path) {
  ASSIGN_OR_RETURN(std::unique_ptr<WritableFile> partial, files_.Create(PartialPath(path)));
  return std::make_unique<FileWriter>(files_, path, std::move(partial));
}

absl::Status FileStorage::CreateFolders(const fs::path& folder) {
  if (!folder.has_relative_path()) return absl::OkStatus();  // It is the working folder, or "/".
  ASSIGN_OR_RETURN(const std::optional<FileInfo> info, files_.Stat(folder));
  if (info && info->is_folder) return absl::OkStatus();
  RETURN_IF_ERROR(CreateFolders(folder.parent_path()));
  RETURN_IF_ERROR(files_.MakeFolder(folder));
  return files_.SyncFolder(FolderOf(folder));
}

absl::StatusOr<std::optional<int64_t>> FileStorage::Size(const fs::path& path) {
  ASSIGN_OR_RETURN(const std::optional<FileInfo> info, files_.Stat(path));
  if (!info || info->is_folder) return std::nullopt;
  return info->size;
}

absl::StatusOr<std::vector<std::string>> FileStorage::List(const fs::path& folder) {
  ASSIGN_OR_RETURN(const std::optional<FileInfo> info, files_.Stat(folder));
  if (!info || !info->is_folder) return std::vector<std::string>();
  ASSIGN_OR_RETURN(std::vector<std::string> names, files_.List(folder));
  std::erase_if(names, [](const std::string& name) { return name.ends_with(kPartialSuffix); });
  std::ranges::sort(names);
  return names;
}

absl::Status FileStorage::Remove(const fs::path& path) {
  ASSIGN_OR_RETURN(const std::optional<FileInfo> folder, files_.Stat(FolderOf(path)));
  if (!folder || !folder->is_folder) return absl::OkStatus();
  RETURN_IF_ERROR(files_.Remove(path));
  // The sync is needed even if the file had gone: an earlier call may have failed just before it.
  return files_.SyncFolder(FolderOf(path));
}

absl::Status FileStorage::RemoveFolder(const fs::path& folder) {
  ASSIGN_OR_RETURN(const std::optional<FileInfo> info, files_.Stat(folder));
  // A link is removed but not followed, since what it leads to belongs to someone else.
  if (info && info->is_folder && !info->is_link) {
    ASSIGN_OR_RETURN(const std::vector<std::string> names, files_.List(folder));
    for (const std::string& name : names) RETURN_IF_ERROR(RemoveFolder(folder / name));
  }
  return files_.Remove(folder);
}

}  // namespace lockstep
