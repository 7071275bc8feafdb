// `lockstep relay` is the process through which another program's rank talks to a coordinator.
#include "cli/relay/relay.h"

#include "absl/time/clock.h"
#include "base/command_line.h"
#include "base/error.h"
#include "base/exit_code.h"
#include "base/signals.h"
#include "base/status_macros.h"
#include "base/text.h"
#include "cli/relay/hosted_coordinator.h"
#include "cli/verbs/verbs.h"
#include "job/job_paths.h"
#include "rpc/credentials.h"
#include "worker/link/grpc_channel.h"

namespace lockstep {
namespace {

struct RelayFlags {
  std::string coordinator = "127.0.0.1:7070";
  ClientCredentialFlags credentials;
  absl::Duration connect_timeout = absl::Minutes(10);
  std::string node;
  std::string run_dir;
  HostedCoordinator::Options hosting;
};

absl::Status Serve(RelayFlags flags) {
  constexpr absl::Duration kWaitForFiles = absl::Seconds(5);
  std::unique_ptr<HostedCoordinator> hosted;
  HostPort address;
  if (flags.run_dir.empty()) {
    ASSIGN_OR_RETURN(address, HostPort::Parse("the coordinator's address", flags.coordinator));
    RETURN_IF_ERROR(AwaitFiles(flags.credentials, kWaitForFiles));
    RETURN_IF_ERROR(ClientCredentials::Read(flags.credentials).status());
  } else {
    RETURN_IF_ERROR(CheckLocalFolder("--run-dir", flags.run_dir));
    flags.hosting.folder = {flags.run_dir};
    ASSIGN_OR_RETURN(hosted, HostedCoordinator::Start(flags.hosting));
    address = hosted->address();
    flags.credentials = hosted->credentials();
    v1::RelayReply reply;
    *reply.mutable_invitation() = hosted->invitation();
    Reply(reply);
  }
  Relay relay(NewGrpcDialer(address, flags.credentials), flags.connect_timeout,
              Printable(flags.node));
  absl::Status served = relay.Serve();
  // If the coordinator has refused this rank at once, the others are still on their way to hear
  // why.
  if (hosted != nullptr && flags.hosting.workers > 1 && !relay.has_voted())
    absl::SleepFor(absl::Seconds(2));
  return served;
}

}  // namespace

absl::StatusOr<int> RelayVerb(CommandLine& line) {
  constexpr int kMostWorkers = 4096;
  RelayFlags flags;
  line.AddText("coordinator", "HOST:PORT", &flags.coordinator,
               "where the coordinator listens (127.0.0.1:7070)")
      .OrVariable("LOCKSTEP_COORDINATOR");
  flags.credentials.AddTo(line);
  line.AddDuration("connect-timeout", &flags.connect_timeout,
                   "how long to wait for the coordinator to appear (10m)")
      .OrVariable("LOCKSTEP_CONNECT_TIMEOUT");
  line.AddText("node", "NAME", &flags.node, "the machine, if this host is a pod on it (none)")
      .OrVariable("LOCKSTEP_NODE");
  line.AddText("run-dir", "DIR", &flags.run_dir, "or start a coordinator, with its record here");
  line.AddNumber("workers", 1, kMostWorkers, &flags.hosting.workers, "for so many ranks (1)");
  line.AddText("public-name", "HOST", &flags.hosting.public_name,
               "which other hosts reach by this name, with TLS and a token");
  line.AddText("metrics-listen", "HOST:PORT", &flags.hosting.metrics_listen,
               "and which serves Prometheus here (a free port on 127.0.0.1)");
  RETURN_IF_ERROR(line.Parse());

  // A scheduler may signal every process of a job, whose program then still has steps to finish.
  // So the relay ends only with its input.
  CatchStopSignals();
  const absl::Status served = Serve(std::move(flags));
  if (!served.ok()) ReplyWithError(served);
  return served.ok() ? kExitDone : ExitCodeOf(served);
}

}  // namespace lockstep
