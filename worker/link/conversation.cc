#include "worker/link/conversation.h"

#include <algorithm>
#include <utility>

namespace lockstep {

std::vector<v1::WorkerMessage> Conversation::Open() {
  identity_.set_attempt(identity_.attempt() + 1);
  std::vector<v1::WorkerMessage> messages(1);
  messages.front().set_generation(assigned_);
  *messages.front().mutable_join() = identity_;
  messages.insert(messages.end(), current_.publications.begin(), current_.publications.end());
  for (const auto* message : {&leaving_, &current_.shard, &current_.question, &current_.failure}) {
    if (*message) messages.push_back(**message);
  }
  return messages;
}

v1::WorkerMessage Conversation::Say(v1::WorkerMessage message) {
  message.set_generation(working_);
  if (message.has_publish()) current_.publications.push_back(message);
  if (message.has_lookup() || message.has_ready() || message.has_vote())
    current_.question = message;
  if (message.has_vote()) current_.undecided_round = message.vote().round();
  if (message.has_shard()) current_.shard = message;
  if (message.has_failure()) current_.failure = message;
  if (message.has_leaving()) leaving_ = message;
  return message;
}

void Conversation::Hear(const v1::CoordinatorMessage& message) {
  const uint64_t generation = message.generation();
  if (message.has_assignment() && generation > assigned_) {
    assigned_ = generation;
    ended_ = generation - 1;
    assignment_ = message.assignment();
    checkup_.reset();
    dismissal_.reset();
    rescue_.reset();
    identity_.set_run_id(assignment_->run_id());
    identity_.set_local_rank(assignment_->local_rank());
  } else if (message.has_checkup()) {
    checkup_ = message.checkup();
  } else if (message.has_dismissal()) {
    // A dismissal can end only a generation that this worker was assigned to. One that names a
    // later generation must not make that generation's assignment look over when it arrives.
    ended_ = std::max(ended_, std::min(generation, assigned_));
    if (generation >= assigned_) dismissal_ = message;
    rescue_.reset();
  } else if (message.has_rescue()) {
    const std::string& folder = message.rescue().checkpoint().folder();
    if (std::exchange(last_rescue_, folder) != folder) rescue_ = message.rescue();
  } else if (generation == working_ && !dismissed() && current_.question) {
    HearAnswer(message);
  }
}

void Conversation::HearAnswer(v1::CoordinatorMessage message) {
  const v1::WorkerMessage& question = *current_.question;
  bool settled = true;
  if (question.has_lookup()) {
    if (!message.has_entry() || message.entry().key() != question.lookup().key()) return;
  } else if (question.has_vote()) {
    // The answer is a decision or a refusal. The round of the one that is absent reads as 0.
    if (std::max(message.decision().round(), message.refusal().round()) != question.vote().round())
      return;
    current_.last_checkpoint =
        std::max(current_.last_checkpoint, message.decision().checkpoint().number());
  } else {
    if (!message.has_order() || message.order().round() != question.ready().round()) return;
    // Ready may be answered several times: by orders to save a checkpoint, and at last by a step.
    // A new stream repeats the latest checkpoint order, which must not be carried out twice.
    v1::Order& order = *message.mutable_order();
    if (order.checkpoint().number() <= current_.last_checkpoint) order.clear_checkpoint();
    current_.last_checkpoint = std::max(current_.last_checkpoint, order.checkpoint().number());
    settled = order.has_next();
    if (!settled && !order.has_checkpoint()) return;
  }
  if (settled) current_.question.reset();
  current_.answers.push_back(std::move(message));
}

std::optional<v1::Assignment> Conversation::TakeAssignment() {
  // Only a new process cures a failure of the worker's own, so this one takes no more work.
  const bool faulty =
      current_.failure && current_.failure->failure().kind() == v1::Failure::KIND_OWN;
  if (!assignment_ || assigned_ <= ended_ || faulty) return std::nullopt;
  working_ = assigned_;
  current_ = {};
  return std::exchange(assignment_, std::nullopt);
}

std::optional<v1::CoordinatorMessage> Conversation::TakeDismissal() {
  std::optional<v1::CoordinatorMessage> message = std::exchange(dismissal_, std::nullopt);
  if (!message) return std::nullopt;
  if (message->generation() == working_ &&
      message->dismissal().decision().round() == current_.undecided_round) {
    current_.undecided_round = 0;
  } else {
    message->mutable_dismissal()->clear_decision();
  }
  return message;
}

bool Conversation::awaits_entry() const {
  return !dismissed() && current_.question && current_.question->has_lookup();
}

std::optional<v1::CoordinatorMessage> Conversation::TakeAnswer() {
  if (dismissed() || current_.answers.empty()) return std::nullopt;
  v1::CoordinatorMessage answer = std::move(current_.answers.front());
  current_.answers.pop_front();
  if (answer.has_decision()) current_.undecided_round = 0;
  return answer;
}

}  // namespace lockstep
