// A worker's side of the protocol, with no I/O, clock or threads.
#pragma once

#include <cstdint>
#include <deque>
#include <optional>
#include <vector>

#include "base/log.h"
#include "proto/control.pb.h"

namespace lockstep {

// It makes streams that break look like one that does not: it remembers what must be said again on
// the next, and passes over what has been heard before or belongs to a generation that is over.
class Conversation {
 public:
  explicit Conversation(v1::Join identity) : identity_(std::move(identity)) {}

  // What to send first on a new stream.
  std::vector<v1::WorkerMessage> Open();

  // Returns the message as it is to be sent. A lookup, Ready or a vote is a question, and only one
  // may be open.
  v1::WorkerMessage Log(v1::WorkerMessage message);

  void Hear(const v1::CoordinatorMessage& message);

  // Begins work in the newest generation, if there is a new one.
  std::optional<v1::Assignment> TakeAssignment();

  // An entry, an order, a decision or a refusal. Each comes once.
  std::optional<v1::CoordinatorMessage> TakeAnswer();

  uint64_t generation() const { return working_; }
  // Whether that generation is over, or there has been none.
  bool dismissed() const { return working_ <= ended_; }

 private:
  // All that belongs to the generation being worked in.
  struct Standing {
    std::vector<v1::WorkerMessage> publications;
    std::optional<v1::WorkerMessage> shard, question, failure;
    std::deque<v1::CoordinatorMessage> answers;
    int64_t checkpoints = 0;  // The number of the last order taken.
  };

  void HearAnswer(v1::CoordinatorMessage message);

  v1::Join identity_;
  uint64_t assigned_ = 0;
  uint64_t working_ = 0;
  uint64_t ended_ = 0;
  std::optional<v1::Assignment> assignment_;  // Not yet taken.
  std::optional<v1::WorkerMessage> leaving_;
  Standing standing_;
};

}  // namespace lockstep
