// Collects the messages for workers, until the end of a batch hands them over as effects.
#pragma once

#include <cstdint>
#include <string>
#include <utility>
#include <vector>

#include "coordinator/core/effects.h"
#include "coordinator/core/membership.h"

namespace lockstep {

class Outbox {
 public:
  // `members` must outlive the outbox, which stamps each message with the current generation.
  explicit Outbox(const Membership& members) : members_(members) {}

  // Each of these adds a message and returns it to be filled in. The next message invalidates it.
  v1::CoordinatorMessage& To(std::vector<StreamId> streams) {
    v1::CoordinatorMessage& message = sends_.emplace_back(std::move(streams)).message;
    message.set_generation(members_.generation());
    return message;
  }
  v1::CoordinatorMessage& To(StreamId stream) { return To(std::vector{stream}); }
  v1::CoordinatorMessage& ToHolders() { return To(StreamsOf(members_.holders())); }
  v1::CoordinatorMessage& ToEveryone() { return To(StreamsOf(members_.Everyone())); }

  // Tells one worker to exit with 1, while the run goes on.
  void TellToExit(StreamId stream, const std::string& message) {
    v1::Finish& finish = *To(stream).mutable_finish();
    finish.set_outcome(v1::OUTCOME_FAILED);
    finish.set_message(message);
  }

  // The refusal carries the vote's own generation, since the worker would ignore any other.
  void RefuseVote(StreamId stream, uint64_t generation, const v1::Vote& vote,
                  const std::string& why) {
    v1::CoordinatorMessage& message = To(stream);
    message.set_generation(generation);
    message.mutable_refusal()->set_round(vote.round());
    message.mutable_refusal()->set_message("the coordinator refused a vote: " + why);
  }

  void HangUp(StreamId stream) { hang_ups_.push_back(stream); }

  void MoveTo(Effects& effects) {
    effects.sends = std::exchange(sends_, {});
    effects.hang_ups = std::exchange(hang_ups_, {});
  }

 private:
  const Membership& members_;
  std::vector<Send> sends_;
  std::vector<StreamId> hang_ups_;
};

}  // namespace lockstep
