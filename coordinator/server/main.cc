// The `lockstep-coordinator` program: its flags, and the options that they give the daemon.
#include "base/command_line.h"
#include "base/exit_code.h"
#include "base/net.h"
#include "base/signals.h"
#include "base/status_macros.h"
#include "coordinator/server/choose_job.h"
#include "coordinator/server/daemon.h"
#include "job/job_paths.h"
#include "rpc/credential_flags.h"

namespace lockstep {
namespace {

struct CoordinatorFlags {
  std::string job;
  std::string run_dir;
  std::string listen = "127.0.0.1:7070";
  std::string metrics_listen = "127.0.0.1:7071";
  std::vector<std::string> overrides;
  bool adopt_checkpoint = false;
  bool new_workers = false;
  bool one_host = false;
  bool same_job = false;
  bool evaluate = false;
  absl::Duration linger;
  absl::Duration lock_timeout;
  std::string health_listen;
  ServerCredentialFlags credentials;
};

absl::StatusOr<CoordinatorFlags> ParseFlags(std::span<char*> words) {
  CoordinatorFlags flags;
  CommandLine line("lockstep-coordinator",
                   "Holds a run's loss scale and record, and decides each step for its workers.",
                   words);
  line.AddText("job", "FILE", &flags.job, "the job file").Required();
  line.AddText("run-dir", "DIR", &flags.run_dir, "where the record and the checkpoints go")
      .Required();
  line.AddText("listen", "HOST:PORT", &flags.listen,
               "for workers and operators (127.0.0.1:7070; port 0 takes a free one)");
  line.AddText("metrics-listen", "HOST:PORT", &flags.metrics_listen,
               "for Prometheus (127.0.0.1:7071)");
  line.AddList("set", "KEY=VALUE", &flags.overrides, "override a key of the job; may be repeated");
  line.AddSwitch("adopt-checkpoint", &flags.adopt_checkpoint,
                 "with no record, go on from the newest whole checkpoint");
  line.AddSwitch("new-workers", &flags.new_workers,
                 "the run's earlier workers are all gone: do not wait for them");
  line.AddSwitch("one-host", &flags.one_host,
                 "every worker runs on this host, so its faults are the job's");
  line.AddSwitch("same-job", &flags.same_job,
                 "go on with the job in the record, whatever the file says now");
  line.AddSwitch("evaluate", &flags.evaluate, "take no step: only validate the initial weights");
  line.AddDuration("linger", &flags.linger,
                   "stay this long after the run's end, for Prometheus and late workers (0s)");
  line.AddDuration("lock-timeout", &flags.lock_timeout,
                   "wait this long for another coordinator to leave the run folder (0s)");
  line.AddText("health-listen", "HOST:PORT", &flags.health_listen, "for gRPC health probes (none)");
  flags.credentials.AddTo(line);
  RETURN_IF_ERROR(line.Parse());
  return flags;
}

absl::StatusOr<int> Main(std::span<char*> words) {
  // This comes first because a container's PID 1 never gets a signal that it has no handler for.
  const std::atomic<int>& signal = CatchStopSignals();
  ASSIGN_OR_RETURN(const CoordinatorFlags flags, ParseFlags(words));
  CoordinatorOptions options = {.folder = {flags.run_dir},
                                .linger = flags.linger,
                                .lock_timeout = flags.lock_timeout,
                                .adopt_checkpoint = flags.adopt_checkpoint,
                                .new_workers = flags.new_workers,
                                .one_host = flags.one_host};
  RETURN_IF_ERROR(CheckLocalFolder("--run-dir", flags.run_dir));
  RaiseDescriptorLimit();
  ASSIGN_OR_RETURN(options.listen, HostPort::Parse("--listen", flags.listen));
  ASSIGN_OR_RETURN(options.metrics_listen,
                   HostPort::Parse("--metrics-listen", flags.metrics_listen));
  ASSIGN_OR_RETURN(
      options.credentials,
      ServerCredentials::Read(flags.credentials, {options.listen, options.metrics_listen}));
  ASSIGN_OR_RETURN(const std::unique_ptr<Health> health, Health::Serve(flags.health_listen));
  options.health = health.get();
  ASSIGN_OR_RETURN(options.job, flags.same_job ? StoredJob(options.folder)
                                               : ChooseJob(options.folder, flags.job,
                                                           flags.overrides, flags.new_workers));
  if (flags.evaluate) options.job.mutable_spec()->set_steps(0);
  return RunCoordinator(options, signal);
}

}  // namespace
}  // namespace lockstep

int main(int argc, char** argv) {
  lockstep::ExitWithoutTeardown(lockstep::Conclude(lockstep::Main(std::span(argv, argc))));
}
