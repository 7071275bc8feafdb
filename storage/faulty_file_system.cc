#include "storage/faulty_file_system.h"

#include <algorithm>
#include <cerrno>
#include <map>
#include <utility>

#include "base/status_macros.h"
#include "storage/file_error.h"

namespace lockstep {

namespace fs = std::filesystem;

// A file or a folder, both as programs see it and as the disk has it.
struct FaultyFileSystem::Node {
  using Entries = std::map<std::string, std::shared_ptr<Node>>;

  bool is_folder = false;
  std::string bytes, synced_bytes;
  Entries entries, synced_entries;

  // Forgets what was not synced, here and in every node below.
  void Crash(const fs::path& path, const ReachedDisk& reached_disk) {
    bytes = synced_bytes;
    if (reached_disk) {
      std::erase_if(synced_entries, [&](const auto& entry) {
        return !entries.contains(entry.first) && reached_disk(path / entry.first);
      });
      for (const auto& [name, node] : entries) {
        if (reached_disk(path / name)) synced_entries[name] = node;
      }
    }
    entries = synced_entries;
    for (const auto& [name, node] : entries) node->Crash(path / name, reached_disk);
  }
};

// As in POSIX, an open file keeps its contents when its name is replaced or removed.
class FaultyFileSystem::OpenFile final : public ObjectReader, public WritableFile {
 public:
  OpenFile(FaultyFileSystem& files, fs::path path, std::shared_ptr<Node> node, int boot)
      : files_(files),
        path_(std::move(path)),
        node_(std::move(node)),
        size_(std::ssize(node_->bytes)),
        boot_(boot) {}

  const fs::path& path() const override { return path_; }
  int64_t size() const override { return size_; }

  absl::Status Read(int64_t offset, std::span<char> out) const override {
    const MutexLock lock(files_.mutex_);
    RETURN_IF_ERROR(files_.Enter(FileOperation::kRead, path_, boot_));
    if (offset + std::ssize(out) > std::ssize(node_->bytes)) return IoError(ENODATA, path_, "read");
    std::copy_n(node_->bytes.begin() + offset, out.size(), out.begin());
    return absl::OkStatus();
  }

  absl::Status Write(std::string_view bytes) override {
    const MutexLock lock(files_.mutex_);
    RETURN_IF_ERROR(files_.Enter(FileOperation::kWrite, path_, boot_));
    node_->bytes += bytes;
    return absl::OkStatus();
  }

  absl::Status Sync() override {
    const MutexLock lock(files_.mutex_);
    RETURN_IF_ERROR(files_.Enter(FileOperation::kSync, path_, boot_));
    node_->synced_bytes = node_->bytes;
    return absl::OkStatus();
  }

 private:
  FaultyFileSystem& files_;
  const fs::path path_;
  const std::shared_ptr<Node> node_;
  const int64_t size_;
  const int boot_;
};

FaultyFileSystem::FaultyFileSystem() : root_(std::make_shared<Node>(Node{.is_folder = true})) {}

void FaultyFileSystem::Fail(FileCalls calls, ErrorClass error_class) {
  const MutexLock lock(mutex_);
  faults_.push_back({std::move(calls), error_class});
}

void FaultyFileSystem::Hang(FileCalls calls) {
  const MutexLock lock(mutex_);
  faults_.push_back({std::move(calls), std::nullopt});
}

void FaultyFileSystem::WaitUntilACallHangs() {
  const MutexLock lock(mutex_);
  while (!a_call_hangs_) changed_.Wait(mutex_);
}

void FaultyFileSystem::Heal() {
  const MutexLock lock(mutex_);
  CancelFaults();
}

int FaultyFileSystem::calls_struck() const {
  const MutexLock lock(mutex_);
  return calls_struck_;
}

void FaultyFileSystem::Crash(const ReachedDisk& reached_disk) {
  const MutexLock lock(mutex_);
  root_->Crash("/", reached_disk);
  ++boot_;
  CancelFaults();
}

void FaultyFileSystem::CancelFaults() {
  faults_.clear();
  calls_struck_ = 0;
  a_call_hangs_ = false;
  ++cancellations_;
  changed_.NotifyAll();
}

absl::Status FaultyFileSystem::Enter(FileOperation operation, const fs::path& path, int boot) {
  bool hangs = false;
  std::optional<ErrorClass> error_class;
  for (Fault& fault : faults_) {
    FileCalls& calls = fault.calls;
    if (calls.operation.value_or(operation) != operation || calls.count == 0 ||
        path.native().find(calls.path_contains) == std::string::npos) {
      continue;
    }
    if (calls.skip > 0) {
      --calls.skip;
      continue;
    }
    --calls.count;
    if (fault.error_class) {
      error_class = fault.error_class;
    } else {
      hangs = true;
    }
  }
  if (hangs || error_class) ++calls_struck_;
  if (hangs) {
    a_call_hangs_ = true;
    changed_.NotifyAll();
    for (const int before = cancellations_; cancellations_ == before;) changed_.Wait(mutex_);
  }
  if (error_class) return MakeError(*error_class, path.string() + ": injected failure");
  return boot == boot_ ? absl::OkStatus() : IoError(ESTALE, path, "be used after a crash");
}

std::shared_ptr<FaultyFileSystem::Node> FaultyFileSystem::Find(const fs::path& path) const {
  std::shared_ptr<Node> node = root_;
  for (const fs::path& name : path.lexically_normal().relative_path()) {
    if (name.empty() || name == ".") continue;
    const auto entry = node->entries.find(name);
    if (entry == node->entries.end()) return nullptr;
    node = entry->second;
  }
  return node;
}

std::shared_ptr<FaultyFileSystem::Node> FaultyFileSystem::FindFolder(const fs::path& path) const {
  std::shared_ptr<Node> node = Find(path);
  return node != nullptr && node->is_folder ? node : nullptr;
}

absl::StatusOr<std::unique_ptr<ObjectReader>> FaultyFileSystem::Open(const fs::path& path) {
  const MutexLock lock(mutex_);
  RETURN_IF_ERROR(Enter(FileOperation::kOpen, path, boot_));
  const std::shared_ptr<Node> node = Find(path);
  if (node == nullptr) return LookupError(ENOENT, path, "be read");
  if (node->is_folder) return LookupError(EISDIR, path, "be read");
  return std::make_unique<OpenFile>(*this, path, node, boot_);
}

absl::StatusOr<std::unique_ptr<WritableFile>> FaultyFileSystem::Create(const fs::path& path) {
  const MutexLock lock(mutex_);
  RETURN_IF_ERROR(Enter(FileOperation::kCreate, path, boot_));
  const std::shared_ptr<Node> folder = FindFolder(path.parent_path());
  if (folder == nullptr) return IoError(ENOENT, path, "create");
  std::shared_ptr<Node>& node = folder->entries[path.filename()];
  if (node == nullptr) node = std::make_shared<Node>();
  if (node->is_folder) return IoError(EISDIR, path, "create");
  node->bytes.clear();
  return std::make_unique<OpenFile>(*this, path, node, boot_);
}

absl::Status FaultyFileSystem::Rename(const fs::path& from, const fs::path& to) {
  const MutexLock lock(mutex_);
  RETURN_IF_ERROR(Enter(FileOperation::kRename, to, boot_));
  const std::shared_ptr<Node> node = Find(from);
  const std::shared_ptr<Node> folder = FindFolder(to.parent_path());
  if (node == nullptr || folder == nullptr) return IoError(ENOENT, to, "create");
  if (FindFolder(to) != nullptr) return IoError(EISDIR, to, "create");
  Find(from.parent_path())->entries.erase(from.filename());
  folder->entries[to.filename()] = node;
  return absl::OkStatus();
}

absl::Status FaultyFileSystem::MakeFolder(const fs::path& folder) {
  const MutexLock lock(mutex_);
  RETURN_IF_ERROR(Enter(FileOperation::kMakeFolder, folder, boot_));
  if (const std::shared_ptr<Node> node = Find(folder))
    return node->is_folder ? absl::OkStatus() : IoError(EEXIST, folder, "create the folder");
  const std::shared_ptr<Node> parent = FindFolder(folder.parent_path());
  if (parent == nullptr) return IoError(ENOENT, folder, "create the folder");
  parent->entries[folder.filename()] = std::make_shared<Node>(Node{.is_folder = true});
  return absl::OkStatus();
}

absl::Status FaultyFileSystem::SyncFolder(const fs::path& folder) {
  const MutexLock lock(mutex_);
  RETURN_IF_ERROR(Enter(FileOperation::kSyncFolder, folder, boot_));
  const std::shared_ptr<Node> node = FindFolder(folder);
  if (node == nullptr) return IoError(ENOENT, folder, "sync");
  node->synced_entries = node->entries;
  return absl::OkStatus();
}

absl::StatusOr<std::vector<std::string>> FaultyFileSystem::List(const fs::path& folder) {
  const MutexLock lock(mutex_);
  RETURN_IF_ERROR(Enter(FileOperation::kList, folder, boot_));
  const std::shared_ptr<Node> node = FindFolder(folder);
  if (node == nullptr) return LookupError(ENOENT, folder, "be listed");
  std::vector<std::string> names;
  names.reserve(node->entries.size());
  for (const auto& [name, child] : node->entries) names.push_back(name);
  // FileSystem promises no order, so a caller that forgets to sort should not pass by luck.
  std::ranges::reverse(names);
  return names;
}

absl::StatusOr<std::optional<FileInfo>> FaultyFileSystem::Stat(const fs::path& path) {
  const MutexLock lock(mutex_);
  RETURN_IF_ERROR(Enter(FileOperation::kStat, path, boot_));
  const std::shared_ptr<Node> node = Find(path);
  if (node == nullptr) return std::nullopt;
  return FileInfo{.size = std::ssize(node->bytes), .is_folder = node->is_folder};
}

absl::Status FaultyFileSystem::Remove(const fs::path& path) {
  const MutexLock lock(mutex_);
  RETURN_IF_ERROR(Enter(FileOperation::kRemove, path, boot_));
  const std::shared_ptr<Node> node = Find(path);
  if (node == nullptr) return absl::OkStatus();
  if (!node->entries.empty()) return IoError(ENOTEMPTY, path, "remove");
  Find(path.parent_path())->entries.erase(path.filename());
  return absl::OkStatus();
}

}  // namespace lockstep
