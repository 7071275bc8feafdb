#include "coordinator/server/daemon.h"

#include <sys/stat.h>
#include <unistd.h>

#include <chrono>

#include "absl/cleanup/cleanup.h"
#include "absl/time/clock.h"
#include "base/error.h"
#include "base/log.h"
#include "base/net.h"
#include "base/pulse.h"
#include "base/retry.h"
#include "base/signals.h"
#include "base/status_macros.h"
#include "base/text.h"
#include "coordinator/core/effect_executor.h"
#include "coordinator/external/external_run.h"
#include "coordinator/record/endpoints.h"
#include "coordinator/record/tally.h"
#include "coordinator/record/write_watch.h"
#include "coordinator/server/checkpoint_keeper.h"
#include "coordinator/server/edited_job.h"
#include "coordinator/server/explainer.h"
#include "coordinator/server/metrics.h"
#include "coordinator/server/resume.h"
#include "coordinator/server/rpc_server.h"
#include "job/job_file.h"
#include "job/layout.h"
#include "models/parameter_table.h"

namespace lockstep {
namespace {

constexpr absl::Duration kTick = absl::Milliseconds(25);
constexpr absl::Duration kPulsePeriod = absl::Milliseconds(250);
constexpr absl::Duration kLongestStall = absl::Minutes(1);
constexpr absl::Duration kWriteRetryPause = absl::Seconds(1);

// Returns the time of day at start-up plus the steady time since then, so that setting the system
// clock trips no deadline.
absl::Time Now() {
  const auto steady = [] {
    return absl::FromChrono(std::chrono::steady_clock::now().time_since_epoch());
  };
  static const absl::Time origin = absl::Now() - steady();
  return origin + steady();
}

// Workers are about to look for the mark, or may have missed it.
bool MayNeedTheMark(const v1::Event& event) {
  return event.kind() == v1::Event::KIND_JOIN || event.kind() == v1::Event::KIND_LOSS ||
         event.kind() == v1::Event::KIND_CHECKPOINT_FAILED;
}

// Everything here runs on one thread, which touches no storage but the run folder. The daemon is
// its own target for the effects on the record and the log.
class Daemon final : private OperatorHandler, private RecordWriter, private Reporter {
 public:
  Daemon(OpenedRun& opened, const CoordinatorOptions& options, const std::atomic<int>& signal)
      : opened_(opened),
        options_(options),
        folder_(options.folder),
        health_(options.health),
        signal_(signal),
        watch_(options.folder.record()) {
    if (!opened.checks) {
      run_ = std::make_unique<ExternalRun>(opened.setup, Now());
      return;
    }
    keeper_.emplace(*opened.checks, opened.setup);
    auto run = std::make_unique<Run>(opened.setup, Now());
    native_ = run.get();
    run_ = std::move(run);
  }

  // The first batch stores the run before endpoints.json tells anyone where the coordinator is.
  absl::Status Listen(const CoordinatorOptions& options) {
    ASSIGN_OR_RETURN(server_, RpcServer::Listen(options.listen, options.credentials,
                                                WorldSize(options.job.spec().parallel())));
    RETURN_IF_ERROR(FinishBatch());
    ASSIGN_OR_RETURN(const HostPort metrics, metrics_.Serve(options.metrics_listen));
    const std::string workers = server_->address().ToString();
    if (run_->exit()) return absl::OkStatus();
    Log(absl::StrCat("listening on ", workers, ", metrics at http://", metrics.ToString(),
                     "/metrics"));
    return WriteEndpoints(options.folder, {getpid(), workers, metrics.ToString()});
  }

  // The main loop. Each turn feeds the core one batch of inputs, and carries out their effects.
  absl::StatusOr<int> Serve() {
    while (!run_->exit()) {
      const std::vector<WorkerInput> inputs =
          backlog_.empty() ? WaitForInputs() : std::exchange(backlog_, {});
      batch_began_ = Now();
      run_->Tick(batch_began_);
      if (signal_ != 0) run_->OnStopSignal(StopIsPatient());
      for (const auto& [stream, message] : inputs) {
        message ? run_->OnMessage(stream, *message) : run_->OnStreamClosed(stream);
      }
      if (batch_began_ - last_look_ >= kPulsePeriod) RETURN_IF_ERROR(KeepRecordInPlace());
      RETURN_IF_ERROR(FinishBatch());
      server_->AnswerOperators(*this);
      RETURN_IF_ERROR(command_failure_);
    }
    RETURN_IF_ERROR(KeepRecordInPlace());
    if (keeper_ && run_->has_ended()) keeper_->RemoveMarkAtExit();
    if (keeper_) keeper_->Silence();
    if (!logged_end_) Log(run_->exit()->message());
    return run_->exit()->outcome();
  }

 private:
  absl::Status FinishBatch() {
    if (keeper_) RETURN_IF_ERROR(keeper_->Report(*native_));
    NoCheckpointFolders none;
    CheckpointFolders& folders = keeper_ ? static_cast<CheckpointFolders&>(*keeper_) : none;
    return ExecuteEffects(
        run_->Advance(),
        {.record = *this, .workers = *server_, .reporter = *this, .checkpoints = folders});
  }

  // SQLite goes on writing to files that have been deleted, and they vanish with the process.
  absl::Status KeepRecordInPlace() {
    last_look_ = Now();
    if (!opened_.record.HasMoved()) return RefuseOverwrittenRecord();
    const std::string what = folder_.record().string() + " was deleted or replaced";
    // Without the lock's file, another coordinator may have the folder.
    if (struct stat lock = {}; fstat(opened_.lock.get(), &lock) == 0 && lock.st_nlink == 0) {
      return BadInput(what,
                      ", with the rest of the run folder. If the checkpoints are left, go on "
                      "from the newest with --adopt-checkpoint.");
    }
    RETURN_IF_ERROR(WithContext(opened_.record.Restore(folder_), what));
    run_->OnRecordRestored(what + " while the run was live, and has been written again in full");
    return FinishBatch();
  }

  // What another program has written over is gone, so all that can be done is to say so at once.
  absl::Status RefuseOverwrittenRecord() {
    const bool last_look = run_->exit() && run_->has_ended();
    if (!watch_.Disturbed() && !last_look) return absl::OkStatus();
    absl::Status whole = opened_.record.Verify();
    if (whole.ok()) watch_.Clear();
    if (whole.ok() || IsPassing(whole)) return absl::OkStatus();
    WriteFileAtomically(folder_.damage_note(), std::string(whole.message()) + "\n").IgnoreError();
    return whole;
  }

  // Also shows signs of life. `lockstep train` takes a coordinator for hung if the lock file's time
  // stops changing. The health service and `lockstep steward` do so if they get no pulse.
  std::vector<WorkerInput> WaitForInputs() {
    if (Now() - last_pulse_ >= kPulsePeriod) {
      futimens(opened_.lock.get(), nullptr);
      last_pulse_ = Now();
      if (health_ != nullptr) health_->Pulse();
      SendPulse(kLongestStall);
      metrics_.Show(GetStatus());
    }
    return server_->TakeInputs(kTick);
  }

  v1::RunStatus GetStatus() override {
    v1::RunStatus status = run_->Status();
    if (blocked_) status.set_state(v1::STATE_BLOCKED);
    return status;
  }

  absl::StatusOr<v1::Explanation> Explain(int64_t step) override {
    return explainer_.Explain(opened_.record, run_->job(), step);
  }

  // A command is a batch of its own, so that it is durable before the operator gets the answer.
  absl::StatusOr<v1::RunStatus> Command(const v1::CommandRequest& request) override {
    if (blocked_ || !command_failure_.ok())
      return PassingError("the record cannot be written, so no command can be taken");
    const v1::CommandRequest::Kind kind = request.kind();
    const bool intervenes =
        kind == v1::CommandRequest::KIND_SET || kind == v1::CommandRequest::KIND_ROLLBACK;
    RETURN_IF_ERROR(intervenes ? run_->OnIntervention(request) : run_->OnCommand(kind));
    const std::string warning = kind == v1::CommandRequest::KIND_RESUME
                                    ? Printable(DescribeIgnoredEdits(options_, run_->job()))
                                    : "";
    if (!warning.empty()) run_->OnEditsIgnored("warning: " + warning);
    RETURN_IF_ERROR(command_failure_ = FinishBatch());
    v1::RunStatus status = GetStatus();
    status.set_warning(warning);
    return status;
  }

  // A passing error, such as a full disk, is retried for up to `faults.step_timeout`. Meanwhile the
  // core gets no input, and nothing that it has decided is sent.
  absl::Status Write(const Writes& writes) override {
    const auto write = [&] {
      watch_.BeforeWriting();
      absl::Status written = opened_.record.Write(opened_.setup.run_id, writes);
      watch_.AfterWriting();
      return written;
    };
    absl::Status status = write();
    if (ClassOf(status) != ErrorClass::kPassing) return status;
    Log(absl::StrCat("the run is paused, since the record cannot be written: ", status.message(),
                     ". Free some space there."));
    blocked_ = true;
    const absl::Time deadline = Now() + Timeouts(opened_.setup.job.spec().faults()).step;
    absl::Time last_try = Now();
    while (ClassOf(status) == ErrorClass::kPassing && signal_ == 0 && Now() < deadline) {
      ServeWhileBlocked();
      if (Now() - last_try < kWriteRetryPause) continue;
      status = write();
      last_try = Now();
    }
    RETURN_IF_ERROR(status);
    blocked_ = false;
    Log("the record can be written again, and the run goes on");
    return absl::OkStatus();
  }

  // Answers heartbeats, so that the workers stay and keep their state. Other inputs wait.
  void ServeWhileBlocked() {
    for (WorkerInput& input : WaitForInputs()) {
      if (!input.message || !input.message->has_heartbeat()) {
        backlog_.push_back(std::move(input));
        continue;
      }
      Send answer = {.to = {input.stream}};
      answer.message.mutable_heartbeat();
      server_->Deliver(answer);
    }
    server_->AnswerOperators(*this);
  }

  void Report(const Effects& effects) override {
    if (effects.writes.step) metrics_.OnDecisionSent(*effects.writes.step, Now() - batch_began_);
    if (effects.writes.state) {
      WriteTally(opened_.lock, *effects.writes.state);
      metrics_.Show(GetStatus());
    }
    for (const v1::Event& event : effects.writes.events) {
      logged_end_ |= event.kind() == v1::Event::KIND_END;
      if (keeper_ && logged_end_) keeper_->Silence();
      if (keeper_ && MayNeedTheMark(event)) keeper_->StartLookingForMark();
      if (event.kind() != v1::Event::KIND_JOIN) Log(event.message());
    }
    for (const std::string& notice : effects.notices) Log(notice);
  }

  OpenedRun& opened_;
  const CoordinatorOptions& options_;
  const RunFolder folder_;
  Health* const health_;
  const std::atomic<int>& signal_;
  WriteWatch watch_;
  std::optional<CheckpointKeeper> keeper_;  // An external run has none.
  std::unique_ptr<StateMachine> run_;
  Run* native_ = nullptr;  // The same run, if it has a keeper.
  Metrics metrics_;
  Explainer explainer_;
  std::unique_ptr<RpcServer> server_;
  std::vector<WorkerInput> backlog_;  // Inputs that arrived while the record was blocked.
  absl::Time batch_began_;
  absl::Time last_pulse_;
  absl::Time last_look_;  // At whether the record is in place.
  bool blocked_ = false;  // True while Write() is retrying.
  bool logged_end_ = false;
  absl::Status command_failure_;  // A command's write that failed, which ends the main loop.
};

}  // namespace

absl::StatusOr<int> RunCoordinator(const CoordinatorOptions& options,
                                   const std::atomic<int>& signal) {
  const v1::ResolvedJob& job = options.job;
  ASSIGN_OR_RETURN(OpenedRun opened, OpenRun(options));
  opened.setup.read_step = [&](int64_t step) {
    return Retry(RetryPatience(job.spec().faults()) / 2,
                 [&] { return opened.record.FindStep(step); });
  };
  const bool external = IsExternal(job.spec());
  if (!external) {
    for (const Parameter& parameter : LogicalParameters(job.model()))
      opened.setup.tensor_names.push_back(parameter.name);
  }

  const int64_t step = opened.setup.state.head().decision().step();
  if (external) {
    Log(absl::StrCat("run ", opened.setup.run_id, " of an external workload: the record has ", step,
                     " steps"));
  } else if (step > 0) {
    Log(absl::StrCat("run ", opened.setup.run_id, ": the record has ", step, " of ",
                     opened.setup.job.spec().steps(), " steps"));
  } else {
    Log(absl::StrCat(
        "run ", opened.setup.run_id, ": ", job.parameters(), " parameters from ",
        job.weight_files().empty() ? "seeded random weights" : job.spec().model().from(), ", ",
        job.train_tokens(), " tokens of data"));
    for (const std::string& notice : job.notices()) Log("notice: " + notice);
  }

  Daemon daemon(opened, options, signal);
  const absl::Cleanup remove_endpoints = [&] { unlink(options.folder.endpoints().c_str()); };
  RETURN_IF_ERROR(daemon.Listen(options));
  return daemon.Serve();
}

}  // namespace lockstep
