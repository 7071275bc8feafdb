// A worker's side of the protocol in proto/control.proto, with no I/O, clock or threads.
#pragma once

#include <cstdint>
#include <deque>
#include <optional>
#include <utility>
#include <vector>

#include "proto/control.pb.h"

namespace lockstep {

// Makes a series of streams that break look like one that does not. It remembers the messages that
// must be sent again on the next stream, and drops those that it has received before or that belong
// to a generation that is over. (A generation is one assignment of workers to ranks.)
//
// It is not thread-safe.
class Conversation {
 public:
  explicit Conversation(v1::Join identity) : identity_(std::move(identity)) {}

  // Returns what to send first on a new stream: a Join, and all that the coordinator may have lost.
  std::vector<v1::WorkerMessage> Open();

  // Remembers a message that the worker wants to send, and returns it with its generation filled
  // in. A lookup, a Ready or a vote is a question, and only one may be unanswered at a time.
  v1::WorkerMessage Say(v1::WorkerMessage message);

  // Takes in a message from the coordinator.
  void Hear(const v1::CoordinatorMessage& message);

  // Moves the worker to the newest generation and returns its assignment, if there is a new one.
  std::optional<v1::Assignment> TakeAssignment();

  // Returns the checkup that the coordinator waits for, if there is one.
  std::optional<v1::Checkup> TakeCheckup() { return std::exchange(checkup_, std::nullopt); }

  // Returns the newest dismissal, if it has yet to be answered with a Holding. It keeps its
  // decision only if that answers this worker's last vote, and TakeAnswer() has not returned it.
  std::optional<v1::CoordinatorMessage> TakeDismissal();

  // Returns an order to write a rescue checkpoint, if there is a new one.
  std::optional<v1::Rescue> TakeRescue() { return std::exchange(rescue_, std::nullopt); }
  // True once the coordinator has no more use for the last one that was taken.
  bool rescue_is_moot() const { return dismissal_ || rescue_ || assigned_ > ended_; }

  // Returns the next answer to a question: an entry, an order, a decision or a refusal. Each is
  // returned once, however often it was received.
  std::optional<v1::CoordinatorMessage> TakeAnswer();

  // The generation that the worker is working in, or 0 before its first.
  uint64_t generation() const { return working_; }
  // True if that generation is over, and also before the first.
  bool dismissed() const { return working_ <= ended_; }
  // True while a lookup is unanswered, which means that a peer has yet to publish that key.
  bool awaits_entry() const;

 private:
  struct GenerationState {
    // These are sent again on each new stream.
    std::vector<v1::WorkerMessage> publications;
    std::optional<v1::WorkerMessage> shard;     // The latest report of a checkpoint shard.
    std::optional<v1::WorkerMessage> question;  // Set until it is answered.
    std::optional<v1::WorkerMessage> failure;

    std::deque<v1::CoordinatorMessage> answers;  // Received, and not yet taken.
    int64_t last_checkpoint = 0;                 // The number of the latest checkpoint order.
    int64_t undecided_round = 0;  // That of the last vote, until its decision has been taken.
  };

  // Keeps `message` if it answers the open question. Requires that there is one.
  void HearAnswer(v1::CoordinatorMessage message);

  v1::Join identity_;
  uint64_t assigned_ = 0;  // The newest generation that this worker has been given a rank in.
  uint64_t working_ = 0;   // The generation of the last assignment that was taken.
  uint64_t ended_ = 0;     // This generation and all before it are over.
  std::optional<v1::Assignment> assignment_;  // Set from its arrival until it is taken.
  std::optional<v1::Checkup> checkup_;  // The same. The coordinator repeats it on a new stream.
  std::optional<v1::CoordinatorMessage> dismissal_;  // The same.
  std::optional<v1::Rescue> rescue_;
  std::string last_rescue_;                   // Its folder.
  std::optional<v1::WorkerMessage> leaving_;  // A request to leave outlasts generations.
  GenerationState current_;                   // The state of generation `working_`.
};

}  // namespace lockstep
