// lockstep-worker
#include <iostream>

#include "base/command_line.h"
#include "base/exit_code.h"
#include "base/log.h"
#include "base/net.h"
#include "base/signals.h"
#include "base/status_macros.h"
#include "rpc/health.h"
#include "worker/collectives/nccl_group.h"
#include "worker/daemon.h"

namespace lockstep {
namespace {

// `lockstep doctor` reads these lines.
int Probe() {
  const absl::StatusOr<std::unique_ptr<cuda::Gpu>> gpu = cuda::OpenGpu(0, DType::kF32);
  std::cout << (gpu.ok() ? "gpu: " + (*gpu)->Description()
                         : absl::StrCat("no gpu: ", gpu.status().message()))
            << "\nnccl: " << NcclVersion() << "\n";
  const absl::StatusOr<int> cudnn = cuda::UsableCudnn();
  std::cout << (cudnn.ok() ? absl::StrCat("cudnn: ", *cudnn)
                           : absl::StrCat("no cudnn: ", cudnn.status().message()))
            << "\n";
  return kExitDone;
}

absl::StatusOr<int> Main(std::span<char*> words) {
  // First of all: as PID 1, a process never gets a signal that it has no handler for.
  const std::atomic<int>& signals = CatchStopSignals();
  const Usage usage = {
      .command = "lockstep-worker",
      .summary =
          "One rank of a run. The coordinator hands it the job, and may start later than it.",
      .flags = ClientCredentials::With(
          {{"coordinator", "HOST:PORT", "where the coordinator listens (127.0.0.1:7070)", false,
            "LOCKSTEP_COORDINATOR"},
           {"address", "HOST", "where peers reach this worker (the route to the coordinator)"},
           {"connect-timeout", "TIME", "how long to wait for the coordinator to appear (10m)"},
           {"quiet", "", "leave it to the coordinator to say how the run ended"},
           {"probe", "", "print the GPU, NCCL and cuDNN that it would use, and exit"},
           Health::kFlag})};
  ASSIGN_OR_RETURN(const CommandLine line, CommandLine::Parse(usage, words));
  SetNcclDefaults();
  if (line.Has("probe")) return Probe();
  WorkerOptions options = {.address = line.Get("address")};
  ASSIGN_OR_RETURN(options.coordinator,
                   HostPort::Parse("--coordinator", line.Get("coordinator", "127.0.0.1:7070")));
  ASSIGN_OR_RETURN(options.credentials, ClientCredentials::Read(line));
  ASSIGN_OR_RETURN(options.connect_timeout, line.GetDuration("connect-timeout", "10m"));
  ASSIGN_OR_RETURN(const std::unique_ptr<Health> health, Health::Serve(line));
  const v1::Finish finish = RunWorker(options, signals);
  if (!line.Has("quiet")) Log(finish.message());
  return finish.outcome();
}

}  // namespace
}  // namespace lockstep

int main(int argc, char** argv) {
  return lockstep::Conclude(lockstep::Main(std::span(argv, argc)));
}
