#include "worker/coordinator_link.h"

#include <unistd.h>

#include <algorithm>
#include <climits>
#include <cstdlib>
#include <random>

#include "base/exit_code.h"
#include "base/status_macros.h"
#include "job/job_file.h"

namespace lockstep {
namespace {

constexpr std::chrono::seconds kExitDeadline{3};

v1::WorkerMessage JoinMessage() {
  char host[HOST_NAME_MAX + 1] = {};
  gethostname(host, HOST_NAME_MAX);
  std::random_device random;
  v1::WorkerMessage message;
  message.mutable_join()->set_incarnation(std::uniform_int_distribution<uint64_t>()(random));
  message.mutable_join()->set_host(host);
  message.mutable_join()->set_pid(getpid());
  return message;
}

}  // namespace

CoordinatorLink::CoordinatorLink(std::unique_ptr<Channel> channel, absl::Duration outage)
    : channel_(std::move(channel)), outage_(outage) {
  Send(JoinMessage());
  reader_ = std::thread(&CoordinatorLink::ReadMessages, this);
  heart_ = std::thread(&CoordinatorLink::SendHeartbeats, this);
}

CoordinatorLink::~CoordinatorLink() {
  channel_->Cancel();
  AwaitFinish().IgnoreError();
  reader_.join();
  heart_.join();
}

absl::StatusOr<v1::Assignment> CoordinatorLink::AwaitAssignment() {
  ASSIGN_OR_RETURN(const v1::CoordinatorMessage message,
                   Receive(v1::CoordinatorMessage::kAssignment));
  const v1::FaultSpec& faults = message.assignment().job().spec().faults();
  const std::scoped_lock lock(mutex_);
  generation_ = message.assignment().generation();
  heartbeat_period_ = std::min(heartbeat_period_, ToDuration(faults.heartbeat_timeout()) / 4);
  outage_ = ToDuration(faults.coordinator_outage());
  pace_changed_.notify_all();
  return message.assignment();
}

void CoordinatorLink::Publish(const std::string& key, const std::string& value) {
  v1::WorkerMessage message;
  message.mutable_publish()->set_key(key);
  message.mutable_publish()->set_value(value);
  Send(std::move(message));
}

absl::StatusOr<std::string> CoordinatorLink::Await(const std::string& key) {
  v1::WorkerMessage message;
  message.mutable_lookup()->set_key(key);
  Send(std::move(message));
  ASSIGN_OR_RETURN(const v1::CoordinatorMessage answer, Receive(v1::CoordinatorMessage::kEntry));
  return answer.entry().value();
}

absl::StatusOr<v1::StepOrder> CoordinatorLink::ReportReady(const std::string& device) {
  v1::WorkerMessage message;
  message.mutable_ready()->set_device(device);
  Send(std::move(message));
  ASSIGN_OR_RETURN(const v1::CoordinatorMessage answer, Receive(v1::CoordinatorMessage::kStart));
  return answer.start();
}

absl::StatusOr<v1::Decision> CoordinatorLink::Submit(const v1::Vote& vote) {
  SetProgress(vote.step(), v1::PHASE_VOTING);
  v1::WorkerMessage message;
  *message.mutable_vote() = vote;
  Send(std::move(message));
  ASSIGN_OR_RETURN(const v1::CoordinatorMessage answer, Receive(v1::CoordinatorMessage::kDecision));
  SetProgress(vote.step(), v1::PHASE_UPDATING);
  return answer.decision();
}

void CoordinatorLink::ReportShard(const v1::Shard& shard) {
  v1::WorkerMessage message;
  *message.mutable_shard_written() = shard;
  Send(std::move(message));
}

void CoordinatorLink::ReportFailure(const absl::Status& failure) {
  v1::WorkerMessage message;
  message.mutable_failure()->set_message(failure.message());
  message.mutable_failure()->set_bad_input(ExitCodeOf(failure) == kExitBadInput);
  message.mutable_failure()->set_peer_lost(absl::IsAborted(failure) ||
                                           absl::IsDeadlineExceeded(failure));
  Send(std::move(message));
}

absl::StatusOr<v1::Finish> CoordinatorLink::AwaitFinish() {
  std::unique_lock lock(mutex_);
  inbox_changed_.wait(lock, [&] { return finish_.has_value(); });
  finish_taken_ = true;
  pace_changed_.notify_all();
  return *finish_;
}

void CoordinatorLink::SetProgress(int64_t step, v1::Phase phase) {
  const std::scoped_lock lock(mutex_);
  progress_.set_step(step);
  progress_.set_phase(phase);
}

void CoordinatorLink::Watch(std::shared_ptr<Group> group) {
  const std::scoped_lock lock(mutex_);
  if (finish_) group->Abort();
  groups_.push_back(std::move(group));
}

void CoordinatorLink::Send(v1::WorkerMessage message) {
  {
    const std::scoped_lock lock(mutex_);
    message.set_generation(generation_);
  }
  channel_->Write(message);
}

absl::StatusOr<v1::CoordinatorMessage> CoordinatorLink::Receive(
    v1::CoordinatorMessage::KindCase kind) {
  std::unique_lock lock(mutex_);
  inbox_changed_.wait(lock, [&] { return finish_ || !inbox_.empty(); });
  if (finish_) return absl::CancelledError(EndingLocked());
  v1::CoordinatorMessage message = std::move(inbox_.front());
  inbox_.pop_front();
  if (message.kind_case() != kind)
    return absl::InternalError("the coordinator sent a message out of turn");
  return message;
}

void CoordinatorLink::ReadMessages() {
  while (std::optional<v1::CoordinatorMessage> message = channel_->Read()) {
    const std::scoped_lock lock(mutex_);
    silence_ = absl::ZeroDuration();
    if (message->has_finish()) {
      EndLocked(message->finish());
    } else if (!message->has_heartbeat()) {
      inbox_.push_back(*std::move(message));
      inbox_changed_.notify_all();
    }
  }
  const std::scoped_lock lock(mutex_);
  EndLocked(absl::UnavailableError("the coordinator is gone"));
}

void CoordinatorLink::SendHeartbeats() {
  std::unique_lock lock(mutex_);
  while (!finish_) {
    v1::WorkerMessage message;
    v1::Heartbeat& heartbeat = *message.mutable_heartbeat() = progress_;
    for (const auto& group : groups_)
      heartbeat.set_collectives(heartbeat.collectives() + group->progress());
    const absl::Duration period = heartbeat_period_;
    lock.unlock();
    Send(std::move(message));
    lock.lock();
    if (!pace_changed_.wait_for(lock, absl::ToChronoNanoseconds(period),
                                [&] { return finish_ || heartbeat_period_ != period; })) {
      silence_ += period;
    }
    if (silence_ > std::max(outage_, period)) {
      EndLocked(absl::UnavailableError(
          absl::StrCat("the coordinator has been silent for ", absl::FormatDuration(outage_))));
    }
  }
  // The training thread may be deep in a long op, or stuck in a library.
  if (!pace_changed_.wait_for(lock, kExitDeadline, [&] { return finish_taken_; })) {
    Say(EndingLocked());
    std::_Exit(finish_->ok() ? (*finish_)->outcome() : v1::OUTCOME_FAILED);
  }
}

std::string CoordinatorLink::EndingLocked() const {
  return finish_->ok() ? (*finish_)->message() : std::string(finish_->status().message());
}

void CoordinatorLink::EndLocked(absl::StatusOr<v1::Finish> finish) {
  if (finish_) return;
  finish_ = std::move(finish);
  for (const auto& group : groups_) group->Abort();
  inbox_changed_.notify_all();
  pace_changed_.notify_all();
}

}  // namespace lockstep
