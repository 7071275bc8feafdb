// Does the coordinator's work on the checkpoints' storage, all of it on other threads.
#pragma once

#include <functional>
#include <future>
#include <list>
#include <optional>
#include <stop_token>
#include <string>

#include "coordinator/core/effect_executor.h"
#include "coordinator/core/run.h"
#include "coordinator/server/pruner.h"

namespace lockstep {

// Only the daemon's main thread calls it.
class CheckpointKeeper final : public CheckpointFolders {
 public:
  // Checks the storage and places the run's mark. An error of the job's refuses the run.
  using Opener = std::function<absl::Status()>;

  // Nothing is deleted until `open` has succeeded, which is tried for as long as it takes. It is
  // null if the storage is open already. `storage` must outlive the keeper.
  CheckpointKeeper(Storage& storage, const Run::Setup& setup, const Opener& open);
  // Waits for the work that has begun.
  ~CheckpointKeeper() override;

  void StartPrune(const Prune& prune) override;
  void StartManifestWrite(const ManifestWrite& write) override;

  // Tells the run of the work that has ended. Returns the error of an Opener that has refused it.
  absl::Status Report(Run& run);

  // The run has ended, so that no worker will look for the mark again.
  void RemoveMarkAtExit() { remove_mark_ = true; }

 private:
  Storage& storage_;
  const std::filesystem::path root_;
  const std::filesystem::path mark_;
  const absl::Duration patience_;
  bool remove_mark_ = false;
  std::stop_source closing_;
  std::future<absl::Status> opening_;  // It is valid until its result has been reported.
  std::optional<Pruner> pruner_;
  std::list<std::pair<std::string, std::future<absl::Status>>> manifests_;  // By folder name.
};

}  // namespace lockstep
