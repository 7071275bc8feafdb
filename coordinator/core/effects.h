// What the coordinator's state machine asks the world to do.
#pragma once

#include <cstdint>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "proto/control.pb.h"
#include "proto/record.pb.h"

namespace lockstep {

// Names one worker's stream. Later streams have higher numbers.
using StreamId = uint64_t;

// One transaction on the record.
struct Writes {
  std::optional<v1::ResolvedJob> job;
  std::optional<v1::RunState> state;
  std::optional<v1::Membership> membership;
  std::optional<v1::CheckpointList> checkpoints;
  std::optional<int64_t> supersede_from;  // A step. It comes before `step` is added.
  std::optional<v1::StepRecord> step;
  std::optional<v1::Validation> validation;  // For the row of its step, if there is one.
  std::vector<v1::Event> events;
};

// A Finish also closes the streams that it goes to.
struct Send {
  std::vector<StreamId> to;
  v1::CoordinatorMessage message;
};

// The result goes to Run::OnManifestWritten.
struct WriteManifestOf {
  std::string name;
  v1::Manifest manifest;
};

// Deletes the checkpoint folders in `drop`, and every other one of this run that is not in `keep`.
struct Prune {
  std::set<std::string> keep;
  std::vector<std::string> drop;
};

// `writes` must be durable before any of the rest is done, and before the next event. That is what
// keeps a worker from hearing a decision that a crash could lose.
struct Effects {
  Writes writes;
  std::vector<Send> sends;
  std::vector<StreamId> hang_ups;  // Streams to close, with no Finish.
  std::vector<WriteManifestOf> manifests;
  std::optional<Prune> prune;
  std::vector<std::string> notices;  // For the user to read, beside the events.
};

}  // namespace lockstep
