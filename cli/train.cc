// lockstep train
#include <sys/wait.h>

#include <optional>

#include "absl/time/clock.h"
#include "base/exit_code.h"
#include "base/signals.h"
#include "base/status_macros.h"
#include "cli/children.h"
#include "cli/progress.h"
#include "cli/verbs.h"
#include "coordinator/record.h"
#include "job/json.h"
#include "job/layout.h"

namespace lockstep {
namespace {

constexpr absl::Duration kRefresh = absl::Milliseconds(100);
constexpr absl::Duration kStartUpRefresh = absl::Milliseconds(5);
// Once one process has failed, the others have this long to say why and go.
constexpr absl::Duration kWindDown = absl::Seconds(5);

// Starts a run's processes on this machine, and shows its record as it grows.
class Supervisor {
 public:
  explicit Supervisor(RunFolder folder) : folder_(std::move(folder)) {}

  absl::StatusOr<int> Run(std::vector<std::string> coordinator_arguments) {
    const std::atomic<int>& signal = CatchStopSignals();
    ASSIGN_OR_RETURN(coordinator_,
                     children_.Start("lockstep-coordinator", std::move(coordinator_arguments)));
    while (!exit_code_) {
      if (!record_ && deadline_ == absl::InfiniteFuture())
        RETURN_IF_ERROR(StartWorkersIfListening());
      std::vector<std::string> lines = children_.ReadLines(record_ ? kRefresh : kStartUpRefresh);
      // In this order: all that a process recorded or said is shown before its exit is.
      const std::vector<Children::Exit> exits = children_.Reap();
      std::ranges::move(children_.ReadLines(absl::ZeroDuration()), std::back_inserter(lines));
      RETURN_IF_ERROR(ShowNewSteps());
      for (const std::string& line : lines) progress_.OnMessage(line);
      if (signal != 0 && !interrupted_) Interrupt();
      for (const Children::Exit& exit : exits) OnExit(exit);
      if (!exit_code_ && absl::Now() > deadline_) {
        progress_.OnMessage(absl::StrCat("lockstep: killing lockstep-coordinator (pid ",
                                         coordinator_, "), which has not ended the run"));
        exit_code_ = kExitFailure;
      }
      progress_.DrawLiveLine();
    }
    if (interrupted_ && exit_code_ == kExitFailure) progress_.OnMessage("lockstep: interrupted");
    return *exit_code_;
  }

 private:
  absl::Status StartWorkersIfListening() {
    const absl::StatusOr<std::string> text = ReadFile(folder_.endpoints(), 1 << 16);
    const absl::StatusOr<nlohmann::json> endpoints = ParseJsonObject(text.value_or(""), "");
    // The file may be another coordinator's.
    if (!endpoints.ok() || endpoints->value("pid", nlohmann::json()) != coordinator_)
      return absl::OkStatus();
    ASSIGN_OR_RETURN(record_, Record::OpenToRead(folder_));
    ASSIGN_OR_RETURN(const Record::Header header, record_->ReadHeader());
    progress_.SetTotalSteps(header.job.spec().steps());
    for (int rank = 0; rank < WorldSize(header.job.spec().parallel()); ++rank) {
      RETURN_IF_ERROR(
          children_.Start("lockstep-worker", {"--coordinator", endpoints->at("listen"), "--quiet"})
              .status());
    }
    return absl::OkStatus();
  }

  absl::Status ShowNewSteps() {
    if (!record_) return absl::OkStatus();
    return record_->ForEachStepAfter(last_step_, [&](const v1::StepRecord& step) {
      last_step_ = step.decision().step();
      progress_.OnStep(step);
    });
  }

  void Interrupt() {
    interrupted_ = true;
    children_.SignalAll(SIGTERM);
    WindDown();
  }

  // The coordinator's exit code is the run's. It knows of a worker's failure, unless the worker
  // never joined.
  void OnExit(const Children::Exit& exit) {
    const bool unexplained = !WIFEXITED(exit.status) || exit.code() > kExitDiverged;
    if (unexplained && !interrupted_) progress_.OnMessage("lockstep: " + exit.Describe());
    if (exit.pid == coordinator_)
      exit_code_ = exit.code() > kExitDiverged ? kExitFailure : exit.code();
    if (exit.code() != kExitDone) WindDown();
  }

  void WindDown() { deadline_ = std::min(deadline_, absl::Now() + kWindDown); }

  const RunFolder folder_;
  Children children_;
  Progress progress_;
  pid_t coordinator_ = 0;
  std::optional<Record> record_;  // Once the workers have been started.
  int64_t last_step_ = 0;
  bool interrupted_ = false;
  absl::Time deadline_ = absl::InfiniteFuture();
  std::optional<int> exit_code_;
};

absl::StatusOr<int> Train(const CommandLine& line) {
  std::vector<std::string> arguments = {
      "--job=" + line.argument(0), "--run-dir=" + line.Get("run-dir"), "--listen=127.0.0.1:0",
      "--metrics-listen=" + line.Get("metrics-listen", "127.0.0.1:0")};
  for (const std::string& assignment : line.GetAll("set"))
    arguments.push_back("--set=" + assignment);
  return Supervisor({line.Get("run-dir")}).Run(std::move(arguments));
}

}  // namespace

Verb TrainVerb() {
  return {
      {.command = "lockstep train",
       .summary = "Runs a job on this machine: a coordinator, and a worker for each rank.",
       .arguments = {"JOB"},
       .flags = {{"run-dir", "DIR", "where the record and the checkpoints go", /*required=*/true},
                 {"set", "KEY=VALUE", "override a key of the job; may be repeated"},
                 {"metrics-listen", "HOST:PORT", "for Prometheus (a free port on 127.0.0.1)"}}},
      Train};
}

}  // namespace lockstep
