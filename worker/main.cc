// lockstep-worker
#include "base/command_line.h"
#include "base/exit_code.h"
#include "base/signals.h"
#include "base/status_macros.h"
#include "worker/collectives/nccl_group.h"
#include "worker/daemon.h"

namespace lockstep {
namespace {

absl::StatusOr<int> Main(std::span<char*> words) {
  // First of all: as PID 1, a process never gets a signal that it has no handler for.
  const std::atomic<int>& signals = CatchStopSignals();
  const Usage usage = {
      .command = "lockstep-worker",
      .summary =
          "One rank of a run. The coordinator hands it the job, and may start later than it.",
      .flags = {{"coordinator", "HOST:PORT", "where the coordinator listens", /*required=*/true},
                {"address", "HOST", "where peers reach this worker (the route to the coordinator)"},
                {"connect-timeout", "TIME", "how long to wait for the coordinator to appear (10m)"},
                {"quiet", "", "leave it to the coordinator to say how the run ended"}}};
  ASSIGN_OR_RETURN(const CommandLine line, CommandLine::Parse(usage, words));
  WorkerOptions options = {.address = line.Get("address")};
  ASSIGN_OR_RETURN(options.coordinator, HostPort::Parse("--coordinator", line.Get("coordinator")));
  if (!absl::ParseDuration(line.Get("connect-timeout", "10m"), &options.connect_timeout)) {
    return BadInput("--connect-timeout is \"", line.Get("connect-timeout"),
                    "\". Write a time such as 30s or 10m.");
  }
  SetNcclDefaults();
  const v1::Finish finish = RunWorker(options, signals);
  if (!line.Has("quiet")) Say(finish.message());
  return finish.outcome();
}

}  // namespace
}  // namespace lockstep

int main(int argc, char** argv) {
  return lockstep::Conclude(lockstep::Main(std::span(argv, argc)));
}
