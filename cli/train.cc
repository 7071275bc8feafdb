// lockstep train
#include "absl/strings/numbers.h"
#include "base/exit_code.h"
#include "cli/supervisor.h"
#include "cli/verbs.h"
#include "rpc/credentials.h"

namespace lockstep {
namespace {

constexpr int kMostStandbys = 64;

absl::StatusOr<int> Train(const CommandLine& line) {
  Supervisor::Options options = {
      .folder = {line.Get("run-dir")},
      .coordinator_arguments = {"--job=" + line.argument(0), "--run-dir=" + line.Get("run-dir")},
      .metrics_listen = line.Get("metrics-listen", "127.0.0.1:0")};
  for (const std::string& assignment : line.GetAll("set"))
    options.coordinator_arguments.push_back("--set=" + assignment);
  for (const std::string flag : {"adopt-checkpoint", "insecure"}) {
    if (line.Has(flag)) options.coordinator_arguments.push_back("--" + flag);
  }
  // Its own coordinator has no TLS, whatever these say of another.
  for (const Flag& flag : ClientCredentials::With({})) unsetenv(flag.variable);
  if (!absl::SimpleAtoi(line.Get("standbys", "0"), &options.standbys) || options.standbys < 0 ||
      options.standbys > kMostStandbys)
    return BadInput("--standbys is \"", line.Get("standbys"), "\". Use a number from 0 to ",
                    kMostStandbys, ".");
  return Supervisor(std::move(options)).Run();
}

}  // namespace

Verb TrainVerb() {
  return {
      {.command = "lockstep train",
       .summary = "Runs or resumes a job on this machine, and restarts any process that dies.",
       .arguments = {"JOB"},
       .flags = {{"run-dir", "DIR", "where the record and the checkpoints go", /*required=*/true},
                 {"set", "KEY=VALUE", "override a key of the job; may be repeated"},
                 {"standbys", "N", "extra workers that wait to take a lost rank (0)"},
                 {"adopt-checkpoint", "", "with no record, go on from the newest whole checkpoint"},
                 {"metrics-listen", "HOST:PORT", "for Prometheus (a free port on 127.0.0.1)"},
                 {"insecure", "", "allow a --metrics-listen that other hosts can reach"}}},
      Train};
}

}  // namespace lockstep
