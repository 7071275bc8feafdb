#include "cli/launcher/supervisor.h"

#include <sys/wait.h>

#include "absl/time/clock.h"
#include "base/command_line.h"
#include "base/exit_code.h"
#include "base/json.h"
#include "base/signals.h"
#include "base/status_macros.h"
#include "job/job_file.h"
#include "job/layout.h"
#include "rpc/credentials.h"

namespace lockstep {
namespace {

constexpr absl::Duration kRefresh = absl::Milliseconds(100);
constexpr absl::Duration kStartUpRefresh = absl::Milliseconds(5);
constexpr absl::Duration kLeastPatience = absl::Seconds(1);
// Once the run is over for one process, the others have this long to say why and go.
constexpr absl::Duration kWindDown = absl::Seconds(5);

}  // namespace

absl::StatusOr<int> Supervisor::Run() {
  const std::atomic<int>& signals = CatchStopSignals();
  // Our own coordinator has no TLS, whatever these say of another.
  for (const Flag& flag : ClientCredentials::With({})) unsetenv(flag.variable);
  while (!exit_code_) {
    if (!wind_down_) RETURN_IF_ERROR(StartWhatIsMissing());
    std::vector<std::string> lines = children_.ReadLines(listening_ ? kRefresh : kStartUpRefresh);
    // In this order: all that a process recorded or said is shown before its exit is.
    const std::vector<Children::Exit> exits = children_.Reap();
    std::ranges::move(children_.ReadLines(absl::ZeroDuration()), std::back_inserter(lines));
    RETURN_IF_ERROR(FollowRecord());
    for (const std::string& line : lines) progress_.OnMessage(line);
    if (signals != signals_) OnSignal(signals);
    for (const Children::Exit& exit : exits) {
      const bool unexplained = !WIFEXITED(exit.status) || exit.code() > kExitDiverged;
      if (unexplained && signals_ == 0) progress_.OnMessage("lockstep: " + exit.Describe());
      exit.pid == coordinator_ ? OnCoordinatorExit(exit) : OnWorkerExit(exit);
    }
    KillWhatHangs();
    if (!exit_code_ && wind_down_ && (coordinator_ == 0 || absl::Now() > wind_down_->first))
      exit_code_ = wind_down_->second;
    progress_.DrawLiveLine();
  }
  if (signals_ > 0 && exit_code_ == kExitFailure)
    progress_.OnMessage("lockstep: interrupted. The same command resumes the run.");
  return *exit_code_;
}

absl::Status Supervisor::StartWhatIsMissing() {
  if (coordinator_ == 0) {
    std::vector<std::string> arguments = options_.coordinator_flags;
    arguments.push_back("--job=" + options_.job);
    arguments.push_back("--run-dir=" + options_.folder.path.string());
    for (const std::string& assignment : options_.overrides)
      arguments.push_back("--set=" + assignment);
    arguments.push_back("--listen=" + listen_);
    arguments.push_back("--metrics-listen=" + options_.metrics_listen);
    if (!record_ || (coordinator_killed_ && workers_ == 0)) arguments.emplace_back("--new-workers");
    if (record_) arguments.emplace_back("--same-job");
    ASSIGN_OR_RETURN(coordinator_, children_.Start("lockstep-coordinator", std::move(arguments)));
  }
  if (!listening_) RETURN_IF_ERROR(NoticeListening());
  for (; record_ && workers_ < WorldSize(spec_.parallel()) + options_.standbys; ++workers_) {
    ASSIGN_OR_RETURN(const pid_t pid,
                     children_.Start("lockstep-worker", {"--coordinator", listen_, "--quiet"}));
    unjoined_[pid] = absl::ZeroDuration();
  }
  return absl::OkStatus();
}

absl::Status Supervisor::NoticeListening() {
  const absl::StatusOr<std::string> text = ReadFile(options_.folder.endpoints(), 1 << 16);
  const absl::StatusOr<nlohmann::json> endpoints = ParseJsonObject(text.value_or(""), "");
  // The file may be another coordinator's.
  if (!endpoints.ok() || endpoints->value("pid", nlohmann::json()) != coordinator_)
    return absl::OkStatus();
  listening_ = true;
  listen_ = endpoints->at("listen");
  options_.metrics_listen = endpoints->at("metrics_listen");
  const bool first = !record_;
  ASSIGN_OR_RETURN(record_, Record::OpenToRead(options_.folder));
  ASSIGN_OR_RETURN(const Record::Header header, record_->ReadHeader());
  spec_ = header.job.spec();
  progress_.SetTotalSteps(spec_.steps());
  if (!first) return absl::OkStatus();
  last_step_ = header.state.head().decision().step();
  ASSIGN_OR_RETURN(last_event_, record_->LastEvent());
  return absl::OkStatus();
}

absl::Status Supervisor::FollowRecord() {
  if (!record_) return absl::OkStatus();
  RETURN_IF_ERROR(record_->ForEachEventAfter(last_event_, [&](int64_t id, const v1::Event& event) {
    last_event_ = id;
    if (event.kind() == v1::Event::KIND_JOIN) unjoined_.erase(event.worker().pid());
    if (event.kind() == v1::Event::KIND_CHECKPOINT) coordinator_restarts_ = worker_restarts_ = 0;
    if (event.kind() == v1::Event::KIND_MISMATCH)
      last_step_ = std::min(last_step_, event.step() - 1);
    // A worker that hangs cannot exit by itself, and holds the memory that its successor needs.
    const bool given_up =
        event.cause() == v1::CAUSE_WORKER_HUNG || event.cause() == v1::CAUSE_WORKER_LOST;
    if (event.kind() == v1::Event::KIND_LOSS && given_up)
      children_.Signal(event.worker().pid(), SIGKILL);
  }));
  return record_->ForEachStepAfter(last_step_, [&](const v1::StepRecord& step) {
    last_step_ = step.decision().step();
    coordinator_restarts_ = worker_restarts_ = 0;
    progress_.OnStep(step);
  });
}

// The coordinator names the workers that hang once they have joined. It touches its lock file while
// it works, and is replaced well before they give up on it. The first one may take any time to
// start, since it reads all the data. Our own stalls, such as Ctrl-Z, do not count.
void Supervisor::KillWhatHangs() {
  const absl::Time now = absl::Now();
  const absl::Duration elapsed = std::min(now - std::exchange(last_watch_, now), 2 * kRefresh);
  const auto watch = [&](std::string_view program, pid_t pid, absl::Duration& silence,
                         const google::protobuf::Duration& limit) {
    const absl::Duration patience = std::max(ToDuration(limit) / 2, kLeastPatience);
    silence += elapsed;
    if (silence <= patience) return;
    progress_.OnMessage(absl::StrCat("lockstep: killing ", program, " (pid ", pid,
                                     "), which has hung for ", absl::FormatDuration(patience)));
    children_.Signal(pid, SIGKILL);
    silence = absl::ZeroDuration();
  };
  std::error_code ignored;
  const auto pulse = std::filesystem::last_write_time(options_.folder.lock(), ignored);
  if (std::exchange(pulse_, pulse) != pulse || !record_ || coordinator_ == 0)
    without_pulse_ = absl::ZeroDuration();
  watch("lockstep-coordinator", coordinator_, without_pulse_, spec_.faults().coordinator_outage());
  if (!listening_ || without_pulse_ > kLeastPatience) return;
  for (auto& [pid, silence] : unjoined_)
    watch("lockstep-worker", pid, silence, spec_.faults().step_timeout());
}

void Supervisor::OnSignal(int count) {
  signals_ = count;
  if (count > 1 || !record_) {
    exit_code_ = kExitFailure;
    return;
  }
  progress_.OnMessage("lockstep: stopping after a checkpoint. Another Ctrl-C stops at once.");
  children_.SignalAll(SIGTERM);
  WindDown(ToDuration(spec_.faults().grace_period()) + kWindDown, kExitFailure);
}

// The coordinator's exit code is the run's, unless it was killed or drained.
void Supervisor::OnCoordinatorExit(const Children::Exit& exit) {
  coordinator_ = 0;
  const bool by_itself = WIFEXITED(exit.status);
  const bool drained = std::exchange(listening_, false) && by_itself;
  coordinator_killed_ = !by_itself;
  if (by_itself && (exit.code() != kExitFailure || !record_ || RunHasEnded())) {
    exit_code_ = exit.code() > kExitDiverged ? kExitFailure : exit.code();
    return;
  }
  const int most = (record_ ? spec_ : DefaultJobSpec()).faults().max_restarts();
  if (signals_ > 0) return;
  wind_down_.reset();  // Its successor knows how the run ended, if it has.
  if (!drained && ++coordinator_restarts_ > most) GiveUp(exit.Describe());
}

// The coordinator counts the failures of ranks. It cannot count a worker that never joins.
void Supervisor::OnWorkerExit(const Children::Exit& exit) {
  const int64_t most = (spec_.faults().max_restarts() + int64_t{1}) *
                       (WorldSize(spec_.parallel()) + options_.standbys);
  --workers_;
  unjoined_.erase(exit.pid);
  if (exit.code() != kExitFailure || RunHasEnded()) {
    // While there is no coordinator, one is yet to be started that gives the exit code.
    if (coordinator_ != 0)
      WindDown(kWindDown, exit.code() > kExitDiverged ? kExitFailure : exit.code());
  } else if (++worker_restarts_ > most && !wind_down_) {
    GiveUp(exit.Describe());
  }
}

void Supervisor::GiveUp(const std::string& what) {
  progress_.OnMessage(
      "lockstep: gave up after too many restarts with no progress (faults.max_restarts): " + what);
  exit_code_ = kExitFailure;
}

bool Supervisor::RunHasEnded() const {
  const absl::StatusOr<Record::Header> header = record_->ReadHeader();
  return header.ok() && header->state.has_finish();
}

void Supervisor::WindDown(absl::Duration time, int exit_code) {
  if (!wind_down_) wind_down_.emplace(absl::Now() + time, exit_code);
}

}  // namespace lockstep
