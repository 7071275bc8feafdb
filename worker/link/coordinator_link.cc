#include "worker/link/coordinator_link.h"

#include <unistd.h>

#include <algorithm>
#include <climits>
#include <cstdlib>
#include <random>

#include "absl/strings/str_cat.h"
#include "base/exit_code.h"
#include "base/log.h"
#include "base/net.h"
#include "base/status_macros.h"
#include "job/job_file.h"

namespace lockstep {
namespace {

constexpr absl::Duration kTick = absl::Milliseconds(25);
constexpr absl::Duration kLongestHeartbeatPeriod = absl::Seconds(1);
constexpr absl::Duration kLongestRetryPause = absl::Milliseconds(300);
constexpr absl::Duration kWaitForWelcome = absl::Seconds(10);
constexpr std::chrono::seconds kExitDeadline{3};

v1::Join NewIdentity() {
  char host[HOST_NAME_MAX + 1] = {};
  gethostname(host, HOST_NAME_MAX);
  std::random_device random;
  v1::Join identity;
  identity.set_incarnation(std::uniform_int_distribution<uint64_t>()(random));
  identity.set_host(host);
  identity.set_pid(getpid());
  return identity;
}

}  // namespace

CoordinatorLink::CoordinatorLink(HostPort coordinator, ClientCredentials credentials,
                                 absl::Duration outage, const std::atomic<int>& signals)
    : coordinator_(std::move(coordinator)),
      credentials_(std::move(credentials)),
      signals_(signals),
      conversation_(NewIdentity()),
      outage_(outage),
      reader_(&CoordinatorLink::ReadStreams, this),
      clock_(&CoordinatorLink::KeepTime, this) {}

CoordinatorLink::~CoordinatorLink() {
  {
    const std::scoped_lock lock(mutex_);
    GiveUpLocked("the worker is shutting down");
  }
  AwaitFinish();
  reader_.join();
  clock_.join();
}

std::optional<v1::Assignment> CoordinatorLink::AwaitAssignment() {
  std::unique_lock lock(mutex_);
  progress_.Clear();
  std::optional<v1::Assignment> assignment;
  changed_.wait(lock, [&] { return finish_ || (assignment = conversation_.TakeAssignment()); });
  return assignment;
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
  ++lookups_;
  const absl::StatusOr<v1::CoordinatorMessage> answer = AwaitAnswer();
  --lookups_;
  RETURN_IF_ERROR(answer.status());
  return answer->entry().value();
}

void CoordinatorLink::ReportReady(int64_t round, const std::string& device,
                                  const std::optional<v1::GpuChoices>& gpu_choices) {
  v1::WorkerMessage message;
  message.mutable_ready()->set_round(round);
  message.mutable_ready()->set_device(device);
  if (gpu_choices) *message.mutable_ready()->mutable_gpu_choices() = *gpu_choices;
  Send(std::move(message));
}

absl::StatusOr<v1::Order> CoordinatorLink::AwaitOrder() {
  ASSIGN_OR_RETURN(const v1::CoordinatorMessage answer, AwaitAnswer());
  return answer.order();
}

absl::StatusOr<v1::Decision> CoordinatorLink::Submit(const v1::Vote& vote) {
  SetProgress(vote.step(), v1::PHASE_VOTING);
  v1::WorkerMessage message;
  *message.mutable_vote() = vote;
  Send(std::move(message));
  ASSIGN_OR_RETURN(const v1::CoordinatorMessage answer, AwaitAnswer());
  if (answer.has_refusal()) return absl::InternalError(answer.refusal().message());
  SetProgress(vote.step(), v1::PHASE_UPDATING);
  return answer.decision();
}

void CoordinatorLink::ReportShard(const v1::ShardReport& report) {
  v1::WorkerMessage message;
  *message.mutable_shard() = report;
  Send(std::move(message));
}

void CoordinatorLink::ReportFailure(v1::Failure::Kind kind, std::string_view message) {
  if (GenerationIsOver()) return;  // Then that is the cause.
  v1::WorkerMessage report;
  report.mutable_failure()->set_kind(kind);
  report.mutable_failure()->set_message(message);
  Send(std::move(report));
}

v1::Finish CoordinatorLink::AwaitFinish() {
  std::unique_lock lock(mutex_);
  changed_.wait(lock, [&] { return finish_.has_value(); });
  finish_taken_ = true;
  ended_.notify_all();
  return *finish_;
}

void CoordinatorLink::SetProgress(int64_t step, v1::Phase phase) {
  const std::scoped_lock lock(mutex_);
  progress_.set_step(step);
  progress_.set_phase(phase);
}

void CoordinatorLink::Watch(std::shared_ptr<Group> group) {
  const std::scoped_lock lock(groups_mutex_);
  groups_.push_back(std::move(group));
  AbortGroupsIfOver();
}

void CoordinatorLink::ReleaseGroups() {
  const std::scoped_lock lock(groups_mutex_);
  for (const auto& group : std::exchange(groups_, {})) group->Abort();
}

void CoordinatorLink::Send(v1::WorkerMessage message) {
  const std::scoped_lock sending(send_mutex_);
  UnlockAndWrite(std::unique_lock(mutex_), std::move(message));
}

void CoordinatorLink::UnlockAndWrite(std::unique_lock<std::mutex> lock, v1::WorkerMessage message) {
  message = conversation_.Log(std::move(message));
  const std::shared_ptr<Channel> channel = channel_;
  lock.unlock();
  if (channel != nullptr) channel->Write(message);
}

absl::StatusOr<v1::CoordinatorMessage> CoordinatorLink::AwaitAnswer() {
  std::unique_lock lock(mutex_);
  std::optional<v1::CoordinatorMessage> answer;
  changed_.wait(lock, [&] {
    return finish_ || conversation_.dismissed() || (answer = conversation_.TakeAnswer());
  });
  if (!answer) return absl::CancelledError("the generation has ended");
  return *std::move(answer);
}

bool CoordinatorLink::GenerationIsOver() {
  const std::scoped_lock lock(mutex_);
  return finish_ || conversation_.dismissed();
}

void CoordinatorLink::AbortGroupsIfOver() {
  if (!GenerationIsOver()) return;
  for (const auto& group : groups_) group->Abort();
}

bool CoordinatorLink::Running() {
  const std::scoped_lock lock(mutex_);
  return !finish_;
}

void CoordinatorLink::ReadStreams() {
  while (Running()) {
    const absl::Status ending = ReadOneStream();
    std::unique_lock lock(mutex_);
    channel_ = nullptr;
    last_error_ = ending.message();
    if (absl::IsInvalidArgument(ending)) GiveUpLocked(last_error_, v1::OUTCOME_BAD_INPUT);
    ended_.wait_for(lock,
                    absl::ToChronoNanoseconds(std::clamp(silence_ / 8, kTick, kLongestRetryPause)),
                    [&] { return finish_.has_value(); });
  }
  const std::scoped_lock lock(groups_mutex_);
  AbortGroupsIfOver();
}

absl::Status CoordinatorLink::ReadOneStream() {
  ASSIGN_OR_RETURN(const std::shared_ptr<Channel> channel,
                   Channel::Open(coordinator_, credentials_, [&] { return Running(); }));
  {
    const std::scoped_lock sending(send_mutex_);
    std::unique_lock lock(mutex_);
    if (finish_) return absl::CancelledError();
    channel_ = channel;
    stream_silence_ = absl::ZeroDuration();
    const std::vector<v1::WorkerMessage> opening = conversation_.Open();
    lock.unlock();
    for (const v1::WorkerMessage& message : opening) channel->Write(message);
  }
  while (true) {
    ASSIGN_OR_RETURN(const v1::CoordinatorMessage message, channel->Read());
    Hear(message);
  }
}

// The training thread cannot go on to the next generation's groups before these are aborted.
void CoordinatorLink::Hear(const v1::CoordinatorMessage& message) {
  const std::scoped_lock aborting(groups_mutex_);
  {
    const std::scoped_lock lock(mutex_);
    silence_ = stream_silence_ = absl::ZeroDuration();
    if (message.has_heartbeat()) return;
    if (message.has_finish() && !finish_) finish_ = message.finish();
    if (message.has_welcome()) {
      faults_ = message.welcome().faults();
      outage_ = ToDuration(faults_->coordinator_outage());
    }
    conversation_.Hear(message);
  }
  changed_.notify_all();
  AbortGroupsIfOver();
}

void CoordinatorLink::KeepTime() {
  std::unique_lock lock(mutex_);
  for (absl::Duration since_heartbeat; !finish_;) {
    const absl::Duration period =
        faults_ ? std::min(kLongestHeartbeatPeriod, ToDuration(faults_->heartbeat_timeout()) / 4)
                : kLongestHeartbeatPeriod;
    const absl::Duration tick = std::min(kTick, period);
    ended_.wait_for(lock, absl::ToChronoNanoseconds(tick));
    EnforceDeadlinesLocked(tick);
    since_heartbeat += tick;
    if (since_heartbeat < period && (signals_ == 0 || said_leaving_)) continue;
    since_heartbeat = absl::ZeroDuration();
    lock.unlock();
    SendHeartbeat();
    lock.lock();
  }
  // The training thread may be deep in a long op, or stuck in a library.
  if (!ended_.wait_for(lock, kExitDeadline, [&] { return finish_taken_; })) {
    Log(finish_->message());
    std::_Exit(finish_->outcome());
  }
}

void CoordinatorLink::EnforceDeadlinesLocked(absl::Duration tick) {
  silence_ += tick;
  stream_silence_ += tick;
  if (silence_ > outage_) {
    const std::string how_long = absl::FormatDuration(outage_);
    GiveUpLocked(faults_ ? absl::StrCat("the coordinator has been silent for ", how_long,
                                        " (faults.coordinator_outage)")
                         : absl::StrCat("no coordinator answered at ", coordinator_.ToString(),
                                        " in ", how_long, " (", last_error_,
                                        "). Check --coordinator, and that it is running."));
  }
  // A connection can die with no sign. A new one is made before the coordinator gives us up.
  const absl::Duration patience =
      faults_ ? ToDuration(faults_->heartbeat_timeout()) * 3 / 4 : kWaitForWelcome;
  if (channel_ != nullptr && stream_silence_ > patience) channel_->Cancel();

  if (signals_ == 0) return;
  const bool nothing_to_save = conversation_.dismissed() || progress_.phase() == v1::PHASE_WAITING;
  if (!faults_ || (channel_ == nullptr && nothing_to_save))
    return GiveUpLocked("stopped by a signal");
  since_signal_ += tick;
  if (since_signal_ > ToDuration(faults_->grace_period()))
    GiveUpLocked("stopped by a signal, with no checkpoint in faults.grace_period");
}

// It waits for no lock that a send or an abort holds, since the deadlines must go on being kept.
void CoordinatorLink::SendHeartbeat() {
  int64_t collectives = 0;
  std::optional<bool> in_collective;  // Without a look at the groups, the last answer stands.
  if (const std::unique_lock groups(groups_mutex_, std::try_to_lock); groups) {
    for (const auto& group : groups_) {
      collectives += group->progress();
      in_collective = in_collective.value_or(false) || group->tracker()->inside();
    }
  }
  const std::unique_lock sending(send_mutex_, std::try_to_lock);
  if (!sending) return;
  std::unique_lock lock(mutex_);
  v1::WorkerMessage message;
  if (signals_ != 0 && !std::exchange(said_leaving_, true)) {
    message.mutable_leaving();
  } else {
    progress_.set_collectives(std::max(progress_.collectives(), collectives));
    if (in_collective) progress_.set_in_collective(*in_collective);
    *message.mutable_heartbeat() = progress_;
    // To wait for a peer's entry is as much a wait for that peer as a collective is.
    if (lookups_ > 0) message.mutable_heartbeat()->set_in_collective(true);
  }
  UnlockAndWrite(std::move(lock), std::move(message));
}

void CoordinatorLink::GiveUpLocked(std::string why, v1::Outcome outcome) {
  if (channel_ != nullptr) channel_->Cancel();
  if (finish_) return;
  finish_.emplace().set_outcome(outcome);
  finish_->set_message(std::move(why));
  changed_.notify_all();
}

}  // namespace lockstep
