#include "worker/link/conversation.h"

#include <algorithm>
#include <utility>
#include "base/log.h"

namespace lockstep {

std::vector<v1::WorkerMessage> Conversation::Open() {
  identity_.set_attempt(identity_.attempt() + 1);
  std::vector<v1::WorkerMessage> messages(1);
  messages.front().set_generation(assigned_);
  *messages.front().mutable_join() = identity_;
  messages.insert(messages.end(), standing_.publications.begin(), standing_.publications.end());
  for (const auto* message :
       {&leaving_, &standing_.shard, &standing_.question, &standing_.failure}) {
    if (*message) messages.push_back(**message);
  }
  return messages;
}

v1::WorkerMessage Conversation::Log(v1::WorkerMessage message) {
  message.set_generation(working_);
  if (message.has_publish()) standing_.publications.push_back(message);
  if (message.has_lookup() || message.has_ready() || message.has_vote())
    standing_.question = message;
  if (message.has_shard()) standing_.shard = message;
  if (message.has_failure()) standing_.failure = message;
  if (message.has_leaving()) leaving_ = message;
  return message;
}

void Conversation::Hear(const v1::CoordinatorMessage& message) {
  const uint64_t generation = message.generation();
  if (message.has_assignment() && generation > assigned_) {
    assigned_ = generation;
    ended_ = generation - 1;
    assignment_ = message.assignment();
    identity_.set_run_id(assignment_->run_id());
    identity_.set_local_rank(assignment_->local_rank());
  } else if (message.has_dismissal()) {
    ended_ = std::max(ended_, std::min(generation, assigned_));
  } else if (generation == working_ && !dismissed() && standing_.question) {
    HearAnswer(message);
  }
}

void Conversation::HearAnswer(v1::CoordinatorMessage message) {
  const v1::WorkerMessage& question = *standing_.question;
  bool settled = true;
  if (question.has_lookup()) {
    if (!message.has_entry() || message.entry().key() != question.lookup().key()) return;
  } else if (question.has_vote()) {
    if (std::max(message.decision().round(), message.refusal().round()) != question.vote().round())
      return;
    standing_.checkpoints =
        std::max(standing_.checkpoints, message.decision().checkpoint().number());
  } else {
    if (!message.has_order() || message.order().round() != question.ready().round()) return;
    v1::Order& order = *message.mutable_order();
    if (order.checkpoint().number() <= standing_.checkpoints) order.clear_checkpoint();
    standing_.checkpoints = std::max(standing_.checkpoints, order.checkpoint().number());
    settled = order.has_next();
    if (!settled && !order.has_checkpoint()) return;
  }
  if (settled) standing_.question.reset();
  standing_.answers.push_back(std::move(message));
}

std::optional<v1::Assignment> Conversation::TakeAssignment() {
  const bool faulty =
      standing_.failure && standing_.failure->failure().kind() == v1::Failure::KIND_OWN;
  if (!assignment_ || assigned_ <= ended_ || faulty) return std::nullopt;
  working_ = assigned_;
  standing_ = {};
  return std::exchange(assignment_, std::nullopt);
}

std::optional<v1::CoordinatorMessage> Conversation::TakeAnswer() {
  if (dismissed() || standing_.answers.empty()) return std::nullopt;
  v1::CoordinatorMessage answer = std::move(standing_.answers.front());
  standing_.answers.pop_front();
  return answer;
}

}  // namespace lockstep
