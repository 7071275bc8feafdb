// `lockstep eval` computes the loss on a job's validation data.
#include <cmath>
#include <cstdlib>
#include <iostream>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_format.h"
#include "base/command_line.h"
#include "base/exit_code.h"
#include "base/status_macros.h"
#include "cli/launcher/supervisor.h"
#include "cli/launcher/tokenize.h"
#include "cli/render/views.h"
#include "cli/verbs/export_run.h"
#include "cli/verbs/verbs.h"
#include "job/job_file.h"
#include "job/job_paths.h"

namespace lockstep {
namespace {

namespace fs = std::filesystem;

struct EvalFlags {
  std::string job;
  std::string run_dir;
  std::vector<std::string> overrides;
  bool json = false;
};

}  // namespace

// An evaluation is a run of no steps in a temporary folder. It therefore uses the job's parallel
// layout, and changes nothing in the user's run folder.
absl::StatusOr<int> EvalVerb(CommandLine& line) {
  EvalFlags flags;
  line.AddArgument("JOB", &flags.job);
  line.AddText("run-dir", "DIR", &flags.run_dir,
               "use this run's newest checkpoint, in place of model.from");
  line.AddList("set", "KEY=VALUE", &flags.overrides, "override a key of the job; may be repeated");
  line.AddSwitch("json", &flags.json, "print JSON");
  RETURN_IF_ERROR(line.Parse());

  // These come before the user's overrides, which may change them. 0 batches means all the data.
  std::vector<std::string> overrides = {"data.train=unused", "validation.batches=0",
                                        "faults.step_timeout=1000h"};
  std::ranges::move(flags.overrides, std::back_inserter(overrides));
  ASSIGN_OR_RETURN(const JobFile file, LoadJobFile(flags.job, overrides));
  const auto& data = file.spec.data().validation();
  if (data.empty())
    return file.places.Refuse("data.validation",
                              "is missing. Name the data to evaluate on, there or with --set.");

  std::error_code ignored;
  std::string scratch = fs::absolute(fs::temp_directory_path(ignored) / "lockstep-eval-XXXXXX");
  if (mkdtemp(scratch.data()) == nullptr)
    return absl::ErrnoToStatus(errno, "cannot create " + scratch);
  const absl::Cleanup remove = [&] { fs::remove_all(scratch, ignored); };
  RETURN_IF_ERROR(CheckLocalFolder("TMPDIR", scratch));
  // A job must name training data, although no step reads it here.
  overrides.insert(overrides.end(),
                   {"data.train=" + ToJsonLine(std::vector(data.begin(), data.end())), "inject=[]",
                    "checkpoint.dir=" + ToJsonLine(scratch + "/checkpoints")});
  ASSIGN_OR_RETURN(int code, TokenizeForJob(flags.job, scratch, overrides));
  if (code != kExitDone) return code;
  int64_t step = 0;
  if (!flags.run_dir.empty()) {
    ASSIGN_OR_RETURN(step, ExportModel(flags.run_dir, scratch + "/model", {}));
    overrides.push_back("model.from=" + ToJsonLine(scratch + "/model"));
  }

  const RunFolder folder = {scratch + "/run"};
  Supervisor::Options options = {flags.job, folder, overrides, {"--evaluate"}};
  ASSIGN_OR_RETURN(code, Supervisor(std::move(options)).Run());
  if (code != kExitDone) return code;
  ASSIGN_OR_RETURN(const Record::Header header, Record::ReadHeaderIn(folder));
  const v1::Validation& result = header.state.validation();
  if (result.tokens() == 0)
    return file.places.Refuse(
        "data.validation",
        "has no supervised token in a whole sample. Add rows, or lower data.sequence_length.");
  const double perplexity = std::exp(result.loss());
  std::cout << (flags.json ? Json{{"step", step},
                                  {"loss", result.loss()},
                                  {"perplexity", perplexity},
                                  {"tokens", result.tokens()}}
                                 .dump()
                           : absl::StrFormat("step %d: loss %.4f, perplexity %.2f, over %d tokens",
                                             step, result.loss(), perplexity, result.tokens()))
            << "\n";
  return kExitDone;
}

}  // namespace lockstep
