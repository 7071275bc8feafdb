// Deletes the checkpoints that a run no longer needs.
#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <thread>
#include <vector>

#include "absl/status/statusor.h"
#include "base/mutex.h"
#include "coordinator/core/effects.h"
#include "storage/storage.h"

namespace lockstep {

// It works on a thread of its own, since storage may be slow, or hang.
class Pruner {
 public:
  // `storage` must outlive the pruner.
  Pruner(Storage& storage, std::filesystem::path root, std::string run_id);
  // Waits for the deletions that were asked for.
  ~Pruner();

  // Returns at once. What is held, or cannot be deleted, is tried again with the next call.
  void Start(const Prune& prune);
  // Failures are no longer logged.
  void Silence();

 private:
  void Work();
  // Takes the names that it has deleted out of `prune.drop`.
  absl::Status Delete(Prune& prune);

  Storage& storage_;
  const std::filesystem::path root_;
  const std::string run_id_;

  Mutex mutex_;
  CondVar changed_;
  std::optional<Prune> next_ ABSL_GUARDED_BY(mutex_);  // All calls since the thread last looked.
  bool closing_ ABSL_GUARDED_BY(mutex_) = false;
  bool silent_ ABSL_GUARDED_BY(mutex_) = false;
  std::thread thread_;
};

}  // namespace lockstep
