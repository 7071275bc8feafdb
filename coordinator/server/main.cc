// lockstep-coordinator
#include "base/command_line.h"
#include "base/exit_code.h"
#include "base/net.h"
#include "base/signals.h"
#include "base/status_macros.h"
#include "coordinator/record/record.h"
#include "coordinator/server/daemon.h"
#include "job/resolve.h"

namespace lockstep {
namespace {

absl::StatusOr<v1::ResolvedJob> StoredJob(const RunFolder& folder) {
  ASSIGN_OR_RETURN(const Record record, Record::OpenToRead(folder));
  ASSIGN_OR_RETURN(Record::Header header, record.ReadHeader());
  return std::move(header.job);
}

absl::StatusOr<int> Main(std::span<char*> words) {
  // First of all: as PID 1, a process never gets a signal that it has no handler for.
  const std::atomic<int>& signal = CatchStopSignals();
  const Usage usage = {
      .command = "lockstep-coordinator",
      .summary = "Holds a run's loss scale and record, and decides each step for its workers.",
      .flags = ServerCredentials::With(
          {{"job", "FILE", "the job file", /*required=*/true},
           {"run-dir", "DIR", "where the record and the checkpoints go", /*required=*/true},
           {"listen", "HOST:PORT",
            "for workers and operators (127.0.0.1:7070; port 0 takes a free one)"},
           {"metrics-listen", "HOST:PORT", "for Prometheus (127.0.0.1:7071)"},
           {"set", "KEY=VALUE", "override a key of the job; may be repeated"},
           {"adopt-checkpoint", "", "with no record, go on from the newest whole checkpoint"},
           {"new-workers", "", "the run's earlier workers are all gone: do not wait for them"},
           {"same-job", "", "go on with the job in the record, whatever the file says now"},
           {"evaluate", "", "take no step: only validate the initial weights"},
           {"linger", "TIME",
            "stay this long after the run's end, for Prometheus and late workers (0s)"},
           {"lock-timeout", "TIME",
            "wait this long for another coordinator to leave the run folder (0s)"},
           Health::kFlag})};
  ASSIGN_OR_RETURN(const CommandLine line, CommandLine::Parse(usage, words));
  CoordinatorOptions options = {.folder = {line.Get("run-dir")},
                                .adopt_checkpoint = line.Has("adopt-checkpoint"),
                                .new_workers = line.Has("new-workers")};
  ASSIGN_OR_RETURN(options.listen,
                   HostPort::Parse("--listen", line.Get("listen", "127.0.0.1:7070")));
  ASSIGN_OR_RETURN(
      options.metrics_listen,
      HostPort::Parse("--metrics-listen", line.Get("metrics-listen", "127.0.0.1:7071")));
  ASSIGN_OR_RETURN(options.credentials,
                   ServerCredentials::Read(line, {options.listen, options.metrics_listen}));
  ASSIGN_OR_RETURN(options.linger, line.GetDuration("linger", "0s"));
  ASSIGN_OR_RETURN(options.lock_timeout, line.GetDuration("lock-timeout", "0s"));
  ASSIGN_OR_RETURN(const std::unique_ptr<Health> health, Health::Serve(line));
  options.health = health.get();
  ASSIGN_OR_RETURN(options.job, line.Has("same-job")
                                    ? StoredJob(options.folder)
                                    : ResolveJob(line.Get("job"), line.GetAll("set")));
  if (line.Has("evaluate")) options.job.mutable_spec()->set_steps(0);
  return RunCoordinator(options, signal);
}

}  // namespace
}  // namespace lockstep

int main(int argc, char** argv) {
  return lockstep::Conclude(lockstep::Main(std::span(argv, argc)));
}
