// What the core asks its caller to do. ExecuteEffects() in effect_executor.h carries it out.
#pragma once

#include <cstdint>
#include <optional>
#include <set>
#include <string>
#include <vector>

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
  std::vector<v1::Event> events;

  bool empty() const {
    return !job && !state && !membership && !checkpoints && !supersede_from && !step &&
           !validation && events.empty();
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

// Deletes the checkpoint folders in `drop`, and every other folder of this run that is not in
// `keep`. `drop` is needed for an adopted checkpoint, whose name carries another run's id.
struct Prune {
  std::set<std::string> keep;
  std::vector<std::string> drop;
};

// Everything that follows from one batch of inputs.
struct Effects {
  Writes writes;
  std::vector<Send> sends;
  std::vector<StreamId> hang_ups;  // Streams to close without a Finish, so the worker may return.
  std::vector<ManifestWrite> manifests;
  std::optional<Prune> prune;
  std::vector<std::string> notices;  // Lines for the log that are not events of the record.
};

}  // namespace lockstep
