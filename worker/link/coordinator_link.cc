#include "worker/link/coordinator_link.h"

#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <climits>
#include <cstdlib>
#include <limits>
#include <random>
#include <utility>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "base/error.h"
#include "base/log.h"
#include "base/retry.h"
#include "base/signals.h"
#include "base/status_macros.h"
#include "base/text.h"
#include "job/job_version.h"
#include "job/protocol.h"
#include "worker/link/beacon.h"

namespace lockstep {
namespace {

// The coordinator refuses a Join of more than 512 bytes, and the other fields take fewer than 100.
constexpr size_t kMostBytesOfNames = 400;

v1::Join NewIdentity(const LinkOptions& options) {
  char host[HOST_NAME_MAX + 1] = {};
  gethostname(host, HOST_NAME_MAX);
  std::random_device random;
  v1::Join identity;
  identity.set_incarnation(std::uniform_int_distribution<uint64_t>()(random));
  identity.set_host(Printable(host));
  identity.set_pid(getpid());
  identity.set_job_version(kNewestJobVersion);
  identity.set_takes_checkups(true);
  identity.set_keeps_state(true);
  *identity.mutable_version() = OwnVersion();
  // Only a host's name that is full of escapes leaves no room, and a run can do without the node's.
  if (identity.host().size() + options.node.size() <= kMostBytesOfNames)
    identity.set_node(options.node);
  identity.set_host_workers(options.host_workers);
  if (options.client) {
    *identity.mutable_client() = *options.client;
    if (options.client->pid() > 0) identity.set_pid(options.client->pid());
  }
  return identity;
}

std::string DescribeTask(int64_t step, v1::Phase phase) {
  const std::string name = absl::AsciiStrToLower(v1::Phase_Name(phase));
  return absl::StrCat("the phase `", absl::StripPrefix(name, "phase_"), "` of step ", step);
}

std::chrono::steady_clock::time_point After(absl::Duration duration) {
  return std::chrono::steady_clock::now() + absl::ToChronoNanoseconds(duration);
}

}  // namespace

CoordinatorLink::CoordinatorLink(std::unique_ptr<Dialer> dialer, absl::Duration connect_timeout,
                                 const std::atomic<int>& signals, LinkOptions options)
    : dialer_(std::move(dialer)),
      signals_(signals),
      options_(std::move(options)),
      conversation_(NewIdentity(options_)),
      deadlines_(dialer_->address(), connect_timeout),
      reader_(&CoordinatorLink::RunReader, this),
      timer_(&CoordinatorLink::RunTimer, this) {}

CoordinatorLink::~CoordinatorLink() {
  Close();
  AwaitFinish();
  reader_.join();
  timer_.join();
}

void CoordinatorLink::Close() {
  const MutexLock lock(mutex_);
  GiveUp("the worker is shutting down");
}

std::optional<v1::Assignment> CoordinatorLink::AwaitAssignment(const Examiner& examine,
                                                               StateKeeper* keeper) {
  while (true) {
    std::optional<v1::CoordinatorMessage> dismissal;
    std::optional<v1::Checkup> checkup;
    std::optional<v1::Rescue> rescue;
    {
      const MutexLock lock(mutex_);
      progress_.Clear();
      if (finish_) return std::nullopt;
      if (std::optional<v1::Assignment> assignment = conversation_.TakeAssignment())
        return assignment;
      dismissal = conversation_.TakeDismissal();
      checkup = conversation_.TakeCheckup();
      rescue = conversation_.TakeRescue();
      if (!dismissal && !checkup && !rescue) AwaitChange();
    }
    if (dismissal && keeper != nullptr) AnswerDismissal(*dismissal, *keeper);
    if (checkup) AnswerCheckup(*checkup, examine);
    if (rescue && keeper != nullptr) AnswerRescue(*rescue, *keeper);
  }
}

void CoordinatorLink::AnswerDismissal(const v1::CoordinatorMessage& dismissal,
                                      StateKeeper& keeper) {
  BeginTask("the check of the state that it holds");
  v1::WorkerMessage message;
  *message.mutable_holding() = keeper.TakeStock(dismissal.dismissal().decision());
  message.mutable_holding()->set_generation(dismissal.generation());
  Send(std::move(message));
}

void CoordinatorLink::AnswerRescue(const v1::Rescue& rescue, StateKeeper& keeper) {
  BeginTask("a rescue checkpoint");
  const auto moot = [this] {
    const MutexLock lock(mutex_);
    deadlines_.OnProgress();  // The writer asks after each piece.
    return finish_ || conversation_.rescue_is_moot();
  };
  v1::WorkerMessage message;
  message.mutable_rescued()->set_folder(rescue.checkpoint().folder());
  *message.mutable_rescued()->mutable_shard() = keeper.WriteRescue(rescue, moot);
  if (!moot()) Send(std::move(message));
}

void CoordinatorLink::AnswerCheckup(const v1::Checkup& checkup, const Examiner& examine) {
  BeginTask("its checkup");
  const absl::StatusOr<v1::CheckupResult> found = examine ? examine(checkup) : v1::CheckupResult();
  v1::WorkerMessage message;
  v1::CheckupResult& result = *message.mutable_checkup();
  result.set_number(checkup.number());
  if (found.ok()) {
    *result.mutable_passed() = found->passed();
    result.set_probe(found->probe());
  } else {
    result.mutable_failed()->set_message(Printable(found.status().message()));
    result.mutable_failed()->set_lasting(!IsPassing(found.status()));
  }
  Send(std::move(message));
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
  ASSIGN_OR_RETURN(const v1::CoordinatorMessage answer, AwaitAnswer());
  return answer.entry().value();
}

bool CoordinatorLink::GenerationIsOver() {
  const MutexLock lock(mutex_);
  return finish_ || conversation_.dismissed();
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

void CoordinatorLink::ReportFailure(v1::Failure::Kind kind, std::string_view message,
                                    bool lasting) {
  NoteProgress();
  if (GenerationIsOver()) return;
  v1::WorkerMessage report;
  report.mutable_failure()->set_kind(kind);
  report.mutable_failure()->set_message(Printable(message));
  report.mutable_failure()->set_lasting(lasting);
  Send(std::move(report));
}

v1::Finish CoordinatorLink::AwaitFinish() {
  const MutexLock lock(mutex_);
  while (!finish_) AwaitChange();
  finish_taken_ = true;
  stopping_.NotifyAll();
  return *finish_;
}

void CoordinatorLink::SetProgress(int64_t step, v1::Phase phase) {
  const MutexLock lock(mutex_);
  progress_.set_step(step);
  progress_.set_phase(phase);
  task_ = DescribeTask(step, phase);
  deadlines_.OnProgress();
}

void CoordinatorLink::BeginTask(std::string task) {
  const MutexLock lock(mutex_);
  task_ = std::move(task);
  deadlines_.OnProgress();
}

void CoordinatorLink::NoteProgress() {
  const MutexLock lock(mutex_);
  deadlines_.OnProgress();
}

absl::Status CoordinatorLink::Unwatched(absl::FunctionRef<absl::Status()> wait) {
  const auto set_waiting = [this](bool waiting) {
    const MutexLock lock(mutex_);
    waiting_ = waiting;
  };
  set_waiting(true);
  absl::Status result = wait();
  set_waiting(false);
  return result;
}

void CoordinatorLink::AwaitChange() {
  waiting_ = true;
  changed_.Wait(mutex_);
  waiting_ = false;
  deadlines_.OnProgress();
}

void CoordinatorLink::Watch(std::shared_ptr<Group> group) {
  uint64_t generation = 0;
  {
    const MutexLock lock(mutex_);
    generation = conversation_.generation();
  }
  groups_.Add(generation, std::move(group));
}

void CoordinatorLink::ReleaseGroups() { groups_.Release(); }

void CoordinatorLink::Send(v1::WorkerMessage message) {
  const MutexLock sending(send_mutex_);
  SendInTurn(std::move(message));
}

// Between streams the message is only noted, and the next stream begins with it.
void CoordinatorLink::SendInTurn(v1::WorkerMessage message) {
  std::shared_ptr<Channel> channel;
  {
    const MutexLock lock(mutex_);
    message = conversation_.Say(std::move(message));
    channel = channel_;
  }
  if (channel != nullptr) channel->Write(message);
}

absl::StatusOr<v1::CoordinatorMessage> CoordinatorLink::AwaitAnswer() {
  const MutexLock lock(mutex_);
  deadlines_.OnProgress();
  while (!finish_ && !conversation_.dismissed()) {
    if (std::optional<v1::CoordinatorMessage> answer = conversation_.TakeAnswer())
      return *std::move(answer);
    AwaitChange();
  }
  return absl::CancelledError("the generation has ended");
}

bool CoordinatorLink::Finished() {
  const MutexLock lock(mutex_);
  return finish_.has_value();
}

void CoordinatorLink::RunReader() {
  while (!Finished()) {
    const absl::Status ending = ReadOneStream();
    const MutexLock lock(mutex_);
    channel_ = nullptr;
    deadlines_.OnStreamEnded(ending.message(), /*refused=*/ClassOf(ending) == ErrorClass::kHost);
    // A token that has worked before is being replaced.
    if (ClassOf(ending) == ErrorClass::kJob && !deadlines_.welcomed())
      GiveUp(ending.message(), v1::OUTCOME_BAD_INPUT);
    if (!finish_) stopping_.WaitUntil(mutex_, After(deadlines_.RetryPause()));
  }
  groups_.AbortThrough(std::numeric_limits<uint64_t>::max());
}

absl::Status CoordinatorLink::ReadOneStream() {
  ASSIGN_OR_RETURN(const std::shared_ptr<Channel> channel,
                   dialer_->Open([this] { return !Finished(); }));
  RETURN_IF_ERROR(BeginStream(channel));
  while (true) {
    ASSIGN_OR_RETURN(const v1::CoordinatorMessage message, channel->Read());
    Receive(message);
  }
}

absl::Status CoordinatorLink::BeginStream(const std::shared_ptr<Channel>& channel) {
  const MutexLock sending(send_mutex_);
  std::vector<v1::WorkerMessage> opening;
  {
    const MutexLock lock(mutex_);
    // GiveUp() could not cancel this channel, so a read from it might never return.
    if (finish_) return absl::CancelledError();
    channel_ = channel;
    deadlines_.OnStreamOpened();
    opening = conversation_.Open();
  }
  for (const v1::WorkerMessage& message : opening) channel->Write(message);
  return absl::OkStatus();
}

void CoordinatorLink::Receive(const v1::CoordinatorMessage& message) {
  std::optional<uint64_t> ended_generation;
  {
    const MutexLock lock(mutex_);
    deadlines_.OnMessage();
    if (message.has_heartbeat()) return;
    if (message.has_welcome()) ReceiveWelcome(message.welcome());
    if (message.has_finish()) SetFinish(message.finish());
    conversation_.Hear(message);
    if (finish_ || conversation_.dismissed()) ended_generation = conversation_.generation();
  }
  changed_.NotifyAll();
  if (ended_generation) groups_.AbortThrough(*ended_generation);
  if (message.has_survey()) StartSurvey(message.survey());
}

// A refusal exits with 1, since the next process may meet a coordinator that has been upgraded.
void CoordinatorLink::ReceiveWelcome(const v1::Welcome& welcome) {
  deadlines_.OnWelcome(welcome.faults());
  if (const std::optional<std::string> why = ReasonNotToPair(welcome.version(), OwnVersion()))
    GiveUp(absl::StrCat("this worker refused the coordinator at ", dialer_->address(), ": ", *why));
  // The first release would take a client for a worker.
  if (options_.client && !welcome.has_version()) {
    GiveUp(absl::StrCat("the coordinator at ", dialer_->address(),
                        " is too old for an external workload. Upgrade it to ", kRelease, "."));
  }
}

// The reader thread must not wait long, so a survey that finds another under way gets no answer.
void CoordinatorLink::StartSurvey(const v1::Survey& survey) {
  if (survey_.valid() &&
      survey_.wait_for(std::chrono::milliseconds(50)) != std::future_status::ready)
    return;
  survey_ = std::async(std::launch::async, [this, survey] {
    v1::WorkerMessage message;
    *message.mutable_survey() = TakeSurvey(survey);
    Send(std::move(message));
  });
}

void CoordinatorLink::RunTimer() {
  bool asked_to_leave = false;
  int64_t mebibytes_read = 0;
  while (!Finished()) {
    const Deadlines::Due due = AwaitTick();
    if (due.pulse && options_.pulse) options_.pulse(*due.pulse);
    // A checkup may have to read a whole corpus, in a single call.
    if (due.heartbeat) {
      const int64_t before = std::exchange(mebibytes_read, read_meter_.Mebibytes());
      if (mebibytes_read > before) NoteProgress();
    }
    if (signals_ != 0 && !asked_to_leave) {
      v1::WorkerMessage request;
      request.mutable_leaving()->set_patient(StopIsPatient());
      asked_to_leave = TrySend(std::move(request));
    } else if (due.heartbeat) {
      TrySend(MakeHeartbeat());
    }
  }
  ExitUnlessFinishIsTaken();
}

// Sleeps for one tick, and does all that is then due, except for the heartbeat and the pulse.
Deadlines::Due CoordinatorLink::AwaitTick() {
  const MutexLock lock(mutex_);
  const absl::Duration tick = deadlines_.TickPeriod();
  stopping_.WaitUntil(mutex_, After(tick));
  const bool holds_work = !conversation_.dismissed() && progress_.phase() != v1::PHASE_WAITING;
  Deadlines::Due due =
      deadlines_.Tick(tick, {.signalled = signals_ != 0,
                             .holds_work = holds_work,
                             .patient = StopIsPatient(),
                             .task = waiting_ || options_.client ? std::string_view() : task_});
  if (due.new_stream) channel_->Cancel();
  if (due.give_up) GiveUp(*due.give_up);
  return due;
}

// Returns false if another thread is sending. That write may be stuck on a dead connection, and the
// timer thread must stay free to cancel it.
bool CoordinatorLink::TrySend(v1::WorkerMessage message) {
  if (!send_mutex_.try_lock()) return false;
  SendInTurn(std::move(message));
  send_mutex_.unlock();
  return true;
}

v1::WorkerMessage CoordinatorLink::MakeHeartbeat() {
  const std::optional<WatchedGroups::Progress> groups = groups_.TryProgress();
  const MutexLock lock(mutex_);
  // While the groups are being aborted, and after their release, the last figures are repeated.
  if (groups) {
    if (groups->collectives > progress_.collectives()) deadlines_.OnProgress();
    progress_.set_collectives(std::max(progress_.collectives(), groups->collectives));
    progress_.set_in_collective(groups->inside);
  }
  v1::WorkerMessage message;
  *message.mutable_heartbeat() = progress_;
  // The coordinator blames a stalled step on the rank that is not waiting for its peers. A rank
  // that waits for a peer's rendezvous entry is as blameless as one in a collective.
  if (conversation_.awaits_entry()) message.mutable_heartbeat()->set_in_collective(true);
  return message;
}

void CoordinatorLink::ExitUnlessFinishIsTaken() {
  const MutexLock lock(mutex_);
  const auto deadline = After(options_.exit_deadline);
  while (!finish_taken_ && stopping_.WaitUntil(mutex_, deadline)) {
  }
  if (finish_taken_) return;
  Log(finish_->message());
  std::_Exit(finish_->outcome());
}

void CoordinatorLink::SetFinish(v1::Finish finish) {
  if (finish_) return;
  finish_ = std::move(finish);
  changed_.NotifyAll();
  stopping_.NotifyAll();
}

void CoordinatorLink::GiveUp(std::string_view why, v1::Outcome outcome) {
  if (channel_ != nullptr) channel_->Cancel();
  v1::Finish finish;
  finish.set_outcome(outcome);
  finish.set_message(why);
  SetFinish(std::move(finish));
}

}  // namespace lockstep
