// Does the coordinator's work on the checkpoints' storage, all of it on other threads.
#pragma once

#include <future>
#include <list>
#include <optional>
#include <stop_token>
#include <string>

#include "coordinator/core/effect_executor.h"
#include "coordinator/core/run.h"
#include "coordinator/server/pruner.h"
#include "coordinator/server/storage_checks.h"

namespace lockstep {

// Only the daemon's main thread calls it.
class CheckpointKeeper final : public CheckpointFolders {
 public:
  // Unless `setup` says that the storage is open, the keeper checks it and places the run's mark.
  // That is tried for as long as it takes, and nothing is deleted until it has succeeded. The
  // storage of `checks` must outlive the keeper.
  CheckpointKeeper(const StorageChecks& checks, const Run::Setup& setup);
  // Waits for the work that has begun.
  ~CheckpointKeeper() override;

  void StartPrune(const Prune& prune) override;
  void StartManifestWrite(const ManifestWrite& write) override;
  void StartInspection(const Inspection& inspection) override;

  // Puts the mark back if it was deleted, and finds out whether the storage can be used from here.
  void StartLookingForMark();

  // Tells the run of the work that has ended. Returns an error if the checks have refused the run.
  absl::Status Report(Run& run);

  // Logs nothing more, so that the outcome is the log's last line.
  void Silence() { pruner_->Silence(); }
  // The run has ended, so that no worker will look for the mark again.
  void RemoveMarkAtExit() { remove_mark_ = true; }

 private:
  void ReportLook(Run& run);
  absl::Status Inspect(const Inspection& inspection) const;

  const StorageChecks checks_;
  const absl::Duration patience_;
  bool remove_mark_ = false;
  std::stop_source closing_;
  std::future<absl::Status> opening_;       // It is valid until its result has been reported.
  std::future<absl::StatusOr<bool>> look_;  // So is this.
  bool mounted_ = true;                     // As the last look found.
  std::optional<Pruner> pruner_;
  std::list<std::pair<std::string, std::future<absl::Status>>> manifests_;  // By folder name.
  std::list<std::pair<Inspection, std::future<absl::Status>>> inspections_;
};

}  // namespace lockstep
