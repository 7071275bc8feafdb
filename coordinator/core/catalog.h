// The run's checkpoints: those that are committed, and those that the ranks are writing.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <string>

#include "absl/status/statusor.h"
#include "coordinator/core/effects.h"

namespace lockstep {

// Those being written are in the cursor of a RunState, which must outlive the catalog.
class Catalog {
 public:
  struct Setup {
    const v1::ResolvedJob& job;
    std::string run_id;
    std::string root;
  };

  Catalog(Setup setup, v1::CheckpointList committed, v1::RunState& state);

  std::string FolderOf(const std::string& name) const { return setup_.root + "/" + name; }

  // What a new generation should load: nothing if there never was a checkpoint, and bad input if
  // all are damaged.
  absl::StatusOr<std::optional<v1::Checkpoint>> NewestWhole() const;

  // It is passed over by this coordinator, and deleted only once it has been replaced.
  void MarkDamaged(const std::string& name, const std::string& why) { damage_[name] = why; }

  // Of the state at the cursor.
  v1::CheckpointOrder Order(uint64_t generation, Effects& effects);
  const v1::Checkpoint* Pending(const std::string& name) const;
  bool IsWriting(int64_t step) const;
  // A rank that has not reported on the checkpoint ordered last, if that is pending.
  std::optional<int> RankStillWriting() const;

  // With the last rank's report, asks for the manifest, or returns why the checkpoint failed.
  std::optional<std::pair<std::string, absl::Status>> OnReport(int rank,
                                                               const v1::ShardReport& report,
                                                               uint64_t generation,
                                                               Effects& effects);

  // For a pending checkpoint. Both prune.
  void Commit(const std::string& name, Effects& effects);
  void Abandon(const std::string& name, Effects& effects);

  // Forgets those of `step` and later.
  void Supersede(int64_t step, Effects& effects);

 private:
  void Retain(const std::vector<v1::Checkpoint>& kept, Effects& effects);
  void Sweep(Effects& effects);

  const Setup setup_;
  v1::CheckpointList committed_;
  v1::RunState& state_;
  std::map<std::string, std::string> damage_;
  std::map<std::string, std::map<int, v1::ShardReport>> reports_;  // By name, then rank.
};

}  // namespace lockstep
