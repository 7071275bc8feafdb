// The coordinator's view of the folder that holds the checkpoints.
#pragma once

#include <filesystem>
#include <future>
#include <map>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "coordinator/core/effects.h"
#include "storage/storage.h"

namespace lockstep {

// Returns the names of the folders in `root` that have a manifest, newest first. A failure of the
// storage is an error, and never an empty list.
absl::StatusOr<std::vector<std::string>> ListCheckpoints(Storage& storage,
                                                         const std::filesystem::path& root);

// Deletes old checkpoints on other threads, since a large one on shared storage takes longer than
// a step. The destructor waits for those threads. Only one thread may call Start().
class Pruner {
 public:
  // `storage` must outlive the pruner.
  Pruner(Storage& storage, std::filesystem::path root, std::string run_id)
      : storage_(storage), root_(std::move(root)), run_id_(std::move(run_id)) {}

  // Lists the root, and starts the deletions. A failure is only logged: the next call finds what
  // is left of this run's folders, and tries again.
  void Start(const Prune& prune);

 private:
  Storage& storage_;
  const std::filesystem::path root_;
  const std::string run_id_;
  std::map<std::string, std::future<void>> deleting_;  // The key is the folder's name.
};

}  // namespace lockstep
