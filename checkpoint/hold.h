// A hold keeps a live run from deleting a checkpoint that another process is reading. It is an
// object beside the checkpoints, so it works across hosts and on S3.
#pragma once

#include <filesystem>
#include <set>
#include <span>
#include <string>
#include <thread>

#include "absl/status/statusor.h"
#include "base/mutex.h"
#include "storage/storage.h"

namespace lockstep {

// A thread renews the hold, and that of a killed reader lapses after ten minutes. A reader that may
// not write goes on without one.
class Hold {
 public:
  // Holds every checkpoint in `root`. So any that the record lists from now on is safe to choose.
  // `storage` must outlive the hold.
  Hold(Storage& storage, const std::filesystem::path& root);
  ~Hold();

  // Lets all go but the checkpoint of this name.
  void Narrow(std::string name);

 private:
  void Write() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void RenewUntilReleased();

  Storage& storage_;
  const std::filesystem::path path_;
  Mutex mutex_;
  CondVar releasing_;
  std::string name_ ABSL_GUARDED_BY(mutex_);  // Empty for all.
  bool released_ ABSL_GUARDED_BY(mutex_) = false;
  std::thread renewer_;  // It is not started if the root is empty, as where a mount is missing.
};

// Returns those of `entries`, a listing of `root`, that are held. It removes holds that have
// lapsed.
absl::StatusOr<std::set<std::string>> HeldAmong(Storage& storage, const std::filesystem::path& root,
                                                std::span<const std::string> entries);

}  // namespace lockstep
