// A file system in memory, for tests, that fails, hangs and crashes on request. Like LevelDB's
// fault-injection file system, it forgets in a crash whatever was not synced.
//
// storage() is the product's own FileStorage on top of it, so a sync that the product omits shows
// up as lost data.
#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <limits>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "base/error.h"
#include "base/mutex.h"
#include "storage/file_storage.h"
#include "storage/file_system.h"

namespace lockstep {

// There is one for each method of FileSystem, and of the files that it opens.
enum class FileOperation : uint8_t {
  kOpen,
  kRead,
  kCreate,
  kWrite,
  kSync,
  kRename,
  kMakeFolder,
  kSyncFolder,
  kList,
  kStat,
  kRemove,
};

// Selects the calls that a fault strikes. By default it selects every call.
struct FileCalls {
  std::optional<FileOperation> operation;
  std::string path_contains;                    // For a rename, the new path counts.
  int skip = 0;                                 // So many matching calls are let through first.
  int count = std::numeric_limits<int>::max();  // Then so many are struck.
};

// It is thread-safe. It has no links, and takes a relative path as starting at the root.
class FaultyFileSystem final : public FileSystem {
 public:
  // Says whether the unsynced creation, rename or removal at a path reached the disk by chance.
  using ReachedDisk = std::function<bool(const std::filesystem::path&)>;

  FaultyFileSystem();

  Storage& storage() { return storage_; }

  // The selected calls have no effect, and return an error of this class.
  void Fail(FileCalls calls, ErrorClass error_class = ErrorClass::kPassing);

  // The selected calls block until Heal(), and then go on as usual. Other calls are not held up.
  void Hang(FileCalls calls);
  void WaitUntilACallHangs();

  // Cancels all faults, and releases the calls that hang.
  void Heal();

  // How many calls have been struck since the last Heal() or Crash().
  int calls_struck() const;

  // Simulates a power cut and a restart. Files go back to the bytes of their last sync. Folders go
  // back to the names of their last sync, but for the changes that `reached_disk` lets through.
  // Open files and hanging calls fail from then on, and all faults are cancelled.
  void Crash(const ReachedDisk& reached_disk = nullptr);

  absl::StatusOr<std::unique_ptr<ObjectReader>> Open(const std::filesystem::path& path) override;
  absl::StatusOr<std::unique_ptr<WritableFile>> Create(const std::filesystem::path& path) override;
  absl::Status Rename(const std::filesystem::path& from, const std::filesystem::path& to) override;
  absl::Status MakeFolder(const std::filesystem::path& folder) override;
  absl::Status SyncFolder(const std::filesystem::path& folder) override;
  absl::StatusOr<std::vector<std::string>> List(const std::filesystem::path& folder) override;
  absl::StatusOr<std::optional<FileInfo>> Stat(const std::filesystem::path& path) override;
  absl::Status Remove(const std::filesystem::path& path) override;

 private:
  struct Node;
  class OpenFile;

  struct Fault {
    FileCalls calls;
    std::optional<ErrorClass> error_class;  // If it is not set, the calls hang.
  };

  // Every call starts here, and meets its faults. `boot` is the boot that the caller belongs to.
  absl::Status Enter(FileOperation operation, const std::filesystem::path& path, int boot)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void CancelFaults() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  // Both return null if there is no such thing.
  std::shared_ptr<Node> Find(const std::filesystem::path& path) const
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  std::shared_ptr<Node> FindFolder(const std::filesystem::path& path) const
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  mutable Mutex mutex_;  // It also guards the contents of every node.
  CondVar changed_;
  std::shared_ptr<Node> root_ ABSL_GUARDED_BY(mutex_);
  std::vector<Fault> faults_ ABSL_GUARDED_BY(mutex_);
  int calls_struck_ ABSL_GUARDED_BY(mutex_) = 0;
  bool a_call_hangs_ ABSL_GUARDED_BY(mutex_) = false;
  int cancellations_ ABSL_GUARDED_BY(mutex_) = 0;  // Calls hang until this number changes.
  int boot_ ABSL_GUARDED_BY(mutex_) = 0;           // The number of crashes so far.

  FileStorage storage_{*this};
};

}  // namespace lockstep
