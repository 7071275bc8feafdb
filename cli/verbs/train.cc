// `lockstep train` runs a whole job on this machine.
#include "base/command_line.h"
#include "base/exit_code.h"
#include "base/status_macros.h"
#include "cli/launcher/hub_model.h"
#include "cli/launcher/supervisor.h"
#include "cli/launcher/tokenize.h"
#include "cli/verbs/verbs.h"
#include "job/job_paths.h"

namespace lockstep {
namespace {

constexpr int kMostStandbys = 64;

struct TrainFlags {
  Supervisor::Options supervisor;
  std::string run_dir;
  bool adopt_checkpoint = false;
  bool insecure = false;
};

}  // namespace

absl::StatusOr<int> TrainVerb(CommandLine& line) {
  TrainFlags flags;
  Supervisor::Options& options = flags.supervisor;
  line.AddArgument("JOB", &options.job);
  line.AddText("run-dir", "DIR", &flags.run_dir, "where the record and the checkpoints go")
      .Required();
  line.AddList("set", "KEY=VALUE", &options.overrides,
               "override a key of the job; may be repeated");
  line.AddNumber("standbys", 0, kMostStandbys, &options.standbys,
                 "extra workers that wait to take a lost rank (0)");
  line.AddSwitch("adopt-checkpoint", &flags.adopt_checkpoint,
                 "with no record, go on from the newest whole checkpoint");
  line.AddText("metrics-listen", "HOST:PORT", &options.metrics_listen,
               "for Prometheus (a free port on 127.0.0.1)");
  line.AddSwitch("insecure", &flags.insecure,
                 "allow a --metrics-listen that other hosts can reach");
  RETURN_IF_ERROR(line.Parse());

  RETURN_IF_ERROR(CheckLocalFolder("--run-dir", flags.run_dir));
  options.folder = {flags.run_dir};
  if (flags.adopt_checkpoint) options.coordinator_flags.emplace_back("--adopt-checkpoint");
  if (flags.insecure) options.coordinator_flags.emplace_back("--insecure");
  const std::filesystem::path cache = options.folder.path / "data";
  RETURN_IF_ERROR(FetchHubModel(options.job, cache, options.overrides));
  ASSIGN_OR_RETURN(const int code, TokenizeForJob(options.job, cache, options.overrides));
  if (code != kExitDone) return code;
  return Supervisor(std::move(options)).Run();
}

}  // namespace lockstep
