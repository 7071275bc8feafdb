#include "cli/launcher/supervisor.h"

#include <iostream>

#include "absl/time/clock.h"
#include "base/error.h"
#include "base/exit_code.h"
#include "base/signals.h"
#include "base/status_macros.h"
#include "coordinator/record/endpoints.h"
#include "job/job_file.h"
#include "job/layout.h"
#include "rpc/credential_flags.h"

namespace lockstep {
namespace {

constexpr absl::Duration kRefresh = absl::Milliseconds(100);
static_assert(kRefresh < HangDetector::kLongestGap);
constexpr absl::Duration kStartUpRefresh = absl::Milliseconds(5);

}  // namespace

Supervisor::Supervisor(Options options)
    : options_(std::move(options)),
      progress_(std::cout, std::cerr),
      policy_(DefaultJobSpec().faults()) {}

absl::StatusOr<int> Supervisor::Run() {
  const std::atomic<int>& signals = CatchStopSignals();
  // The user may have set these for a remote run. The coordinator here has no TLS and no tokens, so
  // its workers must not inherit them.
  for (const char* variable : ClientCredentialFlags::kVariables) unsetenv(variable);
  while (!policy_.exit_code()) {
    if (!policy_.winding_down()) RETURN_IF_ERROR(StartMissingProcesses());
    const auto [lines, exits] = children_.Await(policy_.listening() ? kRefresh : kStartUpRefresh);
    // The record is read after reaping, so that all that a process recorded is shown before its
    // exit is.
    if (absl::Status followed = FollowRecord(); ClassOf(followed) == ErrorClass::kJob)
      return followed;
    for (const std::string& line : lines) progress_.OnMessage(line);
    if (signals != policy_.stop_signals()) OnStopSignal(signals);
    for (const Children::Exit& exit : exits) OnExit(exit);
    KillHungProcesses();
    policy_.OnTick(absl::Now());
    progress_.DrawLiveLine(LiveLineWidth());
  }
  if (!policy_.gave_up_on().empty())
    progress_.OnMessage(
        "lockstep: gave up after too many restarts with no progress (faults.max_restarts): " +
        policy_.gave_up_on());
  if (policy_.stop_signals() > 0 && policy_.exit_code() == kExitFailure)
    progress_.OnMessage("lockstep: interrupted. The same command resumes the run.");
  return *policy_.exit_code();
}

absl::Status Supervisor::StartMissingProcesses() {
  if (policy_.ShouldStartCoordinator()) RETURN_IF_ERROR(StartCoordinator());
  if (!policy_.listening()) RETURN_IF_ERROR(CheckWhetherListening());
  while (policy_.ShouldStartWorker()) {
    ASSIGN_OR_RETURN(const pid_t pid,
                     children_.Start("lockstep-worker", {"--coordinator", listen_, "--quiet"}));
    policy_.OnWorkerStarted();
    hang_detector_.WatchWorker(pid);
  }
  return absl::OkStatus();
}

absl::Status Supervisor::StartCoordinator() {
  std::vector<std::string> arguments = options_.coordinator_flags;
  arguments.push_back("--job=" + options_.job);
  arguments.push_back("--run-dir=" + options_.folder.path.string());
  for (const std::string& assignment : options_.overrides)
    arguments.push_back("--set=" + assignment);
  arguments.push_back("--listen=" + listen_);
  arguments.push_back("--metrics-listen=" + options_.metrics_listen);
  arguments.emplace_back("--one-host");
  if (policy_.EarlierWorkersAreGone()) arguments.emplace_back("--new-workers");
  // The user may have edited the job file since the run began, and a restart must not see that.
  if (record_) arguments.emplace_back("--same-job");
  ASSIGN_OR_RETURN(coordinator_, children_.Start("lockstep-coordinator", std::move(arguments)));
  policy_.OnCoordinatorStarted();
  return absl::OkStatus();
}

// A coordinator writes endpoints.json once it listens.
absl::Status Supervisor::CheckWhetherListening() {
  const std::optional<Endpoints> endpoints = ReadEndpoints(options_.folder);
  // An earlier coordinator may have left the file, or another one may be using the folder.
  if (!endpoints || endpoints->pid != coordinator_) return absl::OkStatus();
  listen_ = endpoints->listen;
  options_.metrics_listen = endpoints->metrics_listen;
  const bool first = !record_;
  ASSIGN_OR_RETURN(record_, Record::OpenToRead(options_.folder));
  ASSIGN_OR_RETURN(const Record::Header header, record_->ReadHeader());
  spec_ = header.job.spec();
  policy_.OnCoordinatorListening(spec_.faults(), WorldSize(spec_.parallel()) + options_.standbys);
  progress_.SetTotalSteps(spec_.steps());
  if (spec_.has_epochs() ||
      std::ranges::any_of(header.job.train_files(), &v1::Fingerprint::has_index))
    progress_.SetBatchesPerEpoch(header.job.batches_per_epoch());
  if (!first) return absl::OkStatus();
  // A resumed run shows only what happens from now on.
  last_step_ = header.state.head().decision().step();
  ASSIGN_OR_RETURN(last_event_, record_->LastEvent());
  return absl::OkStatus();
}

absl::Status Supervisor::FollowRecord() {
  if (!record_) return absl::OkStatus();
  // The coordinator puts back a record that was deleted, as a new file.
  if (record_->HasMoved()) {
    absl::StatusOr<Record> restored = Record::OpenToRead(options_.folder);
    if (!restored.ok()) return absl::OkStatus();
    record_ = *std::move(restored);
  }
  bool job_changed = false;
  RETURN_IF_ERROR(record_->ForEachEventAfter(last_event_, [&](int64_t id, const v1::Event& event) {
    last_event_ = id;
    if (event.kind() == v1::Event::KIND_JOIN) {
      hang_detector_.ForgetWorker(event.worker().pid());
      policy_.OnWorkerJoined(event.worker().pid());
    }
    if (event.kind() == v1::Event::KIND_CHECKPOINT) policy_.OnProgress();
    // A replay differed from the record, so the steps from there on are decided and shown again.
    if (event.kind() == v1::Event::KIND_MISMATCH)
      last_step_ = std::min(last_step_, event.step() - 1);
    if (event.kind() == v1::Event::KIND_ROLLBACK) last_step_ = std::min(last_step_, event.step());
    job_changed |= event.kind() == v1::Event::KIND_JOB_CHANGED;
    // A worker that hangs cannot exit by itself, and holds the memory that its successor needs.
    const bool given_up =
        event.cause() == v1::CAUSE_WORKER_HUNG || event.cause() == v1::CAUSE_WORKER_LOST;
    if (event.kind() == v1::Event::KIND_LOSS && given_up)
      children_.Signal(event.worker().pid(), SIGKILL);
  }));
  if (job_changed) {
    ASSIGN_OR_RETURN(const Record::Header header, record_->ReadHeader());
    progress_.SetTotalSteps(header.job.spec().steps());
  }
  return record_->ForEachStepAfter(last_step_, [&](const v1::StepRecord& step) {
    last_step_ = step.decision().step();
    policy_.OnProgress();
    progress_.OnStep(step);
  });
}

void Supervisor::OnStopSignal(int count) {
  if (!policy_.OnStopSignal(count, absl::Now(), StopIsPatient())) return;
  progress_.OnMessage("lockstep: stopping after a checkpoint. Another Ctrl-C stops at once.");
  children_.PassOnStopSignal();
}

void Supervisor::OnExit(const Children::Exit& exit) {
  if (exit.unexplained() && policy_.stop_signals() == 0)
    progress_.OnMessage("lockstep: " + exit.Describe());
  if (exit.pid == coordinator_) {
    coordinator_ = 0;
    policy_.OnCoordinatorExit(exit, RunHasEnded());
  } else {
    hang_detector_.ForgetWorker(exit.pid);
    policy_.OnWorkerExit(exit, RunHasEnded(), absl::Now());
  }
}

void Supervisor::KillHungProcesses() {
  std::error_code ignored;
  const auto touched = std::filesystem::last_write_time(options_.folder.lock(), ignored);
  // The first coordinator reads all the data before it listens. That may take any time, so it is
  // not watched until then.
  const HangDetector::CoordinatorState coordinator = {
      .pid = record_ ? coordinator_ : 0,
      .listening = policy_.listening(),
      .showed_life = std::exchange(lock_touched_, touched) != touched};
  for (const HangDetector::Hang& hang :
       hang_detector_.Check(absl::Now(), coordinator, spec_.faults())) {
    progress_.OnMessage(absl::StrCat("lockstep: killing ", hang.program, " (pid ", hang.pid,
                                     "), which has hung for ", absl::FormatDuration(hang.limit)));
    children_.Signal(hang.pid, SIGKILL);
  }
}

bool Supervisor::RunHasEnded() const {
  if (!record_) return false;
  const absl::StatusOr<v1::RunState> state = record_->ReadState();
  return state.ok() && state->has_finish();
}

}  // namespace lockstep
