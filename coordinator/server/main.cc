// The `lockstep-coordinator` program, which turns its flags into the daemon's options.
#include "base/command_line.h"
#include "base/exit_code.h"
#include "base/net.h"
#include "base/signals.h"
#include "base/status_macros.h"
#include "coordinator/server/choose_job.h"
#include "coordinator/server/daemon.h"
#include "coordinator/server/flags.h"
#include "job/external.h"
#include "job/job_paths.h"

namespace lockstep {
namespace {

absl::StatusOr<int> Main(std::span<char*> words) {
  // This comes first because a container's PID 1 never gets a signal that it has no handler for.
  const std::atomic<int>& signal = CatchStopSignals();
  CoordinatorFlags flags;
  CommandLine line("lockstep-coordinator",
                   "Holds a run's loss scale and record, and decides each step for its workers.",
                   words);
  flags.AddTo(line);
  RETURN_IF_ERROR(line.Parse());
  CoordinatorOptions options = {.job_file = flags.job,
                                .overrides = flags.overrides,
                                .folder = {flags.run_dir},
                                .linger = flags.linger,
                                .lock_timeout = flags.lock_timeout,
                                .adopt_checkpoint = flags.adopt_checkpoint,
                                .new_workers = flags.new_workers,
                                .one_host = flags.one_host,
                                .hosts = flags.hosts};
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
  if (flags.evaluate && IsExternal(options.job.spec()))
    return NotForExternal("--evaluate", "Leave it out.");
  if (flags.evaluate) options.job.mutable_spec()->set_steps(0);
  return RunCoordinator(options, signal);
}

}  // namespace
}  // namespace lockstep

int main(int argc, char** argv) {
  lockstep::ExitWithoutTeardown(lockstep::Conclude(lockstep::Main(std::span(argv, argc))));
}
