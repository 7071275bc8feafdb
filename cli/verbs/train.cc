// lockstep train
#include "absl/strings/numbers.h"
#include "base/command_line.h"
#include "base/error.h"
#include "base/exit_code.h"
#include "base/status_macros.h"
#include "cli/launcher/supervisor.h"
#include "cli/launcher/tokenize.h"
#include "cli/verbs/verbs.h"

namespace lockstep {
namespace {

constexpr int kMostStandbys = 64;

absl::StatusOr<int> Train(const CommandLine& line) {
  Supervisor::Options options = {line.argument(0), {line.Get("run-dir")}, line.GetAll("set")};
  options.metrics_listen = line.Get("metrics-listen", options.metrics_listen);
  for (const std::string flag : {"adopt-checkpoint", "insecure"}) {
    if (line.Has(flag)) options.coordinator_flags.push_back("--" + flag);
  }
  if (!absl::SimpleAtoi(line.Get("standbys", "0"), &options.standbys) || options.standbys < 0 ||
      options.standbys > kMostStandbys)
    return BadInput("--standbys is \"", line.Get("standbys"), "\". Use a number from 0 to ",
                    kMostStandbys, ".");
  ASSIGN_OR_RETURN(const int code,
                   TokenizeForJob(options.job, options.folder.path / "data", options.overrides));
  if (code != kExitDone) return code;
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
