// What the coordinator's state machine asks the world to do.
#pragma once

#include <cstdint>
#include <string>
#include <variant>
#include <vector>

#include "proto/control.pb.h"
#include "proto/record.pb.h"

namespace lockstep {

// Names one worker's stream. Never reused.
using StreamId = uint64_t;

namespace effect {

// A Finish also closes the streams that it goes to.
struct Send {
  std::vector<StreamId> to;
  v1::CoordinatorMessage message;
};

struct StoreStep {
  v1::StepRecord step;
};

// Writes the manifest, records the checkpoint, and prunes older ones. The result goes back to the
// state machine.
struct CommitCheckpoint {
  std::string folder;
  v1::Manifest manifest;
};

// Deletes what was written of a checkpoint that will never be committed.
struct DiscardCheckpoint {
  std::string folder;
};

// Something for the user to read.
struct Announce {
  std::string message;
};

struct StoreOutcome {
  v1::Finish finish;
};

}  // namespace effect

// Effects are carried out in order, and a store is durable before the next effect begins. That is
// what keeps a worker from hearing a decision that a crash could lose.
using Effect = std::variant<effect::Send, effect::StoreStep, effect::CommitCheckpoint,
                            effect::DiscardCheckpoint, effect::Announce, effect::StoreOutcome>;

}  // namespace lockstep
