// What the core asks its caller to do. ExecuteEffects() in effect_executor.h carries it out.
#pragma once

#include <cstdint>
#include <limits>
#include <optional>
#include <set>
#include <string>
#include <utility>
#include <variant>
#include <vector>

#include "checkpoint/names.h"
#include "proto/control.pb.h"
#include "proto/record.pb.h"

namespace lockstep {

// Identifies one worker's gRPC stream. A later stream has a higher number.
using StreamId = uint64_t;

// One transaction on the record. What is not set stays as it was stored.
struct Writes {
  std::optional<v1::ResolvedJob> job;
  std::optional<v1::RunState> state;
  std::optional<v1::Membership> membership;
  std::optional<v1::CheckpointList> checkpoints;
  // The rows of this step and all later ones leave the history, before `step` is added.
  std::optional<int64_t> supersede_from;
  std::optional<v1::StepRecord> step;
  // The loss is added to the row of the validated step, if the record has that row.
  std::optional<v1::Validation> validation;
  // The same for the norm of a step's update. A row that has one keeps it.
  struct UpdateNorm {
    int64_t step = 0;
    double norm = 0;
  };
  std::optional<UpdateNorm> update_norm;
  std::vector<v1::Event> events;

  bool empty() const {
    return !job && !state && !membership && !checkpoints && !supersede_from && !step &&
           !validation && !update_norm && events.empty();
  }
};

// One message for one or more workers. A Finish also closes the streams that it goes to.
struct Send {
  std::vector<StreamId> to;
  v1::CoordinatorMessage message;
};

// Asks for the manifest of a checkpoint whose shards are all written. The caller reports the result
// to Run::OnManifestWritten().
struct ManifestWrite {
  std::string name;  // The name of the checkpoint's folder.
  v1::Manifest manifest;
};

// What a worker sees in the checkpoints' storage may be its host's view alone, so the coordinator
// looks too. The caller reports to Run::OnInspected(): OK if the thing is there and whole,
// corruption if it is not, and any other error if that could not be found out.
struct ProbeSearch {
  uint64_t worker;  // Its incarnation.
  v1::CheckupResult checkup;
};
struct DamageCheck {
  v1::Join worker;
  v1::Checkpoint checkpoint;
  std::string complaint;
};
using Inspection = std::variant<ProbeSearch, DamageCheck>;

// Asks for the deletion of the checkpoint folders that are no longer needed.
struct Prune {
  std::set<std::string> keep;
  // These go whatever their names say. An adopted checkpoint's carries another run's id.
  std::vector<std::string> drop;
  // The generation and step of the newest order. The folders are listed some time later, and those
  // from here on may belong to orders that were given meanwhile.
  std::pair<uint64_t, int64_t> spare_from = {std::numeric_limits<uint64_t>::max(), 0};

  // Says whether a folder that a listing has found is to go, beside those in `drop`.
  bool Dooms(const std::string& name, const std::string& run_id) const {
    const std::optional<CheckpointLabel> label = ParseCheckpointFolderName(name);
    return label && label->run_id == run_id && !keep.contains(name) &&
           std::pair(label->generation, label->step) < spare_from;
  }
};

// Everything that follows from one batch of inputs.
struct Effects {
  Writes writes;
  std::vector<Send> sends;
  std::vector<StreamId> hang_ups;  // Streams to close without a Finish, so the worker may return.
  std::vector<ManifestWrite> manifests;
  std::vector<Inspection> inspections;
  std::optional<Prune> prune;
  std::vector<std::string> notices;  // Lines for the log that are not events of the record.
};

}  // namespace lockstep
