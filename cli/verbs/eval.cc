// lockstep eval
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

namespace lockstep {
namespace {

namespace fs = std::filesystem;

// A run of no steps, in a folder of its own, so that it uses the job's layout and touches nothing.
absl::StatusOr<int> Eval(const CommandLine& line) {
  std::vector<std::string> overrides = {"data.train=unused", "validation.batches=0",
                                        "faults.step_timeout=1000h"};
  std::ranges::move(line.GetAll("set"), std::back_inserter(overrides));
  ASSIGN_OR_RETURN(const JobFile file, LoadJobFile(line.argument(0), overrides));
  const auto& data = file.spec.data().validation();
  if (data.empty())
    return file.places.Refuse("data.validation",
                              "is missing. Name the data to evaluate on, there or with --set.");

  std::error_code ignored;
  std::string scratch = fs::absolute(fs::temp_directory_path(ignored) / "lockstep-eval-XXXXXX");
  if (mkdtemp(scratch.data()) == nullptr)
    return absl::ErrnoToStatus(errno, "cannot create " + scratch);
  const absl::Cleanup remove = [&] { fs::remove_all(scratch, ignored); };
  overrides.insert(overrides.end(),
                   {"data.train=" + Dump(std::vector(data.begin(), data.end())), "inject=[]",
                    "checkpoint.dir=" + Dump(scratch + "/checkpoints")});
  ASSIGN_OR_RETURN(int code, TokenizeForJob(line.argument(0), scratch, overrides));
  if (code != kExitDone) return code;
  int64_t step = 0;
  if (line.Has("run-dir")) {
    ASSIGN_OR_RETURN(step, ExportModel(line.Get("run-dir"), scratch + "/model", {}));
    overrides.push_back("model.from=" + Dump(scratch + "/model"));
  }

  const RunFolder folder = {scratch + "/run"};
  Supervisor::Options options = {line.argument(0), folder, overrides, {"--evaluate"}};
  ASSIGN_OR_RETURN(code, Supervisor(std::move(options)).Run());
  if (code != kExitDone) return code;
  ASSIGN_OR_RETURN(const Record record, Record::OpenToRead(folder));
  ASSIGN_OR_RETURN(const Record::Header header, record.ReadHeader());
  const v1::Validation& result = header.state.validation();
  if (result.tokens() == 0)
    return file.places.Refuse(
        "data.validation",
        "has no supervised token in a whole sample. Add rows, or lower data.sequence_length.");
  const double perplexity = std::exp(result.loss());
  std::cout << (line.Has("json")
                    ? Json{{"step", step},
                           {"loss", result.loss()},
                           {"perplexity", perplexity},
                           {"tokens", result.tokens()}}
                          .dump()
                    : absl::StrFormat("step %d: loss %.4f, perplexity %.2f, over %d tokens", step,
                                      result.loss(), perplexity, result.tokens()))
            << "\n";
  return kExitDone;
}

}  // namespace

Verb EvalVerb() {
  return {{.command = "lockstep eval",
           .summary =
               "Computes the loss on a job's validation data, for its model or a run's checkpoint.",
           .arguments = {"JOB"},
           .flags = {{"run-dir", "DIR", "use this run's newest checkpoint, in place of model.from"},
                     {"set", "KEY=VALUE", "override a key of the job; may be repeated"},
                     {"json", "", "print JSON"}}},
          Eval};
}

}  // namespace lockstep
