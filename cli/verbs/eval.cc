// `lockstep eval` computes the loss on a job's validation data.
#include <cmath>
#include <cstdlib>
#include <iostream>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/match.h"
#include "absl/strings/str_format.h"
#include "base/command_line.h"
#include "base/exit_code.h"
#include "base/status_macros.h"
#include "base/text.h"
#include "cli/launcher/hub_model.h"
#include "cli/launcher/supervisor.h"
#include "cli/launcher/tokenize.h"
#include "cli/render/views.h"
#include "cli/verbs/export_run.h"
#include "cli/verbs/verbs.h"
#include "job/external.h"
#include "job/job_file.h"
#include "job/job_keys.h"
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

// Returns the settings that leave a job only what an evaluation needs, with the user's among them.
absl::StatusOr<std::vector<std::string>> EvaluationOverrides(const EvalFlags& flags) {
  // These come before the user's, which may change them. 0 batches means all the data.
  std::vector<std::string> overrides = {"validation.batches=0", "faults.step_timeout=1000h",
                                        "steps=1"};
  const auto names_data = [](const std::string& one) {
    return absl::StartsWithIgnoreCase(one, "data.validation=");
  };
  if (std::ranges::any_of(flags.overrides, names_data))
    overrides.emplace_back("data.validation_share=0");
  overrides.insert(overrides.end(), flags.overrides.begin(), flags.overrides.end());
  overrides.emplace_back("inject=[]");
  if (const absl::StatusOr<JobFile> written = LoadJobFile(flags.job, {});
      written.ok() && IsExternal(written->spec))
    return NotForExternal("`lockstep eval`", "Evaluate in that program.");

  std::vector<std::string> without_training = overrides;
  without_training.insert(without_training.end(), {"data.train=unused", "data.weights=[]"});
  ASSIGN_OR_RETURN(const JobFile file, LoadJobFile(flags.job, without_training));
  if (!HasValidation(file.spec))
    return file.places.Refuse("data.validation",
                              "is missing. Name the data to evaluate on, there or with --set.");
  if (file.spec.data().validation_share() > 0) return overrides;
  // A job must name training data, although no step reads it here.
  const v1::DataEntry first = ValidationEntries(file.spec.data()).front();
  without_training.push_back("data.train=" +
                             ToJsonLine(std::vector(first.path().begin(), first.path().end())));
  return without_training;
}

// Reads the data as the run did: with its tokenizer, which the export has, and with its own split.
absl::Status FollowRun(const EvalFlags& flags, std::vector<std::string>& overrides) {
  const absl::StatusOr<Record::Header> header = Record::ReadHeaderIn({flags.run_dir});
  if (!header.ok()) return absl::OkStatus();  // It may be a checkpoint alone.
  const v1::ResolvedJob& run = header->job;
  if (!run.tokenizer().folder().empty()) overrides.emplace_back("data.tokenizer=auto");
  if (std::ranges::count(run.train_files(), 0, &v1::Fingerprint::token_bytes) > 0)
    overrides.emplace_back("data.tokenizer=bytes");

  ASSIGN_OR_RETURN(const JobFile file, LoadJobFile(flags.job, overrides));
  if (file.spec.data().validation_share() == 0) return absl::OkStatus();
  const v1::DataSpec& data = run.spec().data();
  if (data.validation_share() == 0)
    return file.places.Refuse("data.validation_share",
                              "is set, but the run has trained on all its data. Name other data "
                              "with --set data.validation=FILE.");
  const bool has_stream =
      std::ranges::count(run.train_sources(), v1::PACKING_STREAM, &v1::DataSource::packing) > 0;
  if (has_stream && file.spec.data().sequence_length() != data.sequence_length())
    return file.places.Refuse("data.sequence_length", "is ", file.spec.data().sequence_length(),
                              ", but the run has held out samples of ", data.sequence_length(),
                              " tokens. Use that.");
  overrides.push_back(absl::StrCat("seed=", run.spec().seed()));
  for (const char* key : {"data.validation_share", "data.packing"})
    overrides.push_back(absl::StrCat(key, "=", ValueOfKey(run.spec(), key)));
  return absl::OkStatus();
}

void Print(const v1::Validation& result, int64_t step, bool json) {
  if (json) {
    Json all = {{"step", step},
                {"loss", result.loss()},
                {"perplexity", std::exp(result.loss())},
                {"tokens", result.tokens()}};
    if (!result.sources().empty()) all["sources"] = ToJson(result.sources());
    std::cout << ToJsonLine(all) << "\n";
    return;
  }
  const auto describe = [](const auto& part) {
    return absl::StrFormat("loss %.4f, perplexity %.2f, over %d tokens\n", part.loss(),
                           std::exp(part.loss()), part.tokens());
  };
  std::cout << "step " << step << ": " << describe(result);
  for (const v1::SourceValidation& source : result.sources())
    std::cout << "  " << Printable(source.name()) << ": " << describe(source);
}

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

  ASSIGN_OR_RETURN(std::vector<std::string> overrides, EvaluationOverrides(flags));
  std::error_code ignored;
  std::string scratch = fs::absolute(fs::temp_directory_path(ignored) / "lockstep-eval-XXXXXX");
  if (mkdtemp(scratch.data()) == nullptr)
    return absl::ErrnoToStatus(errno, "cannot create " + scratch);
  const absl::Cleanup remove = [&] { fs::remove_all(scratch, ignored); };
  RETURN_IF_ERROR(CheckLocalFolder("TMPDIR", scratch));
  overrides.push_back("checkpoint.dir=" + ToJsonLine(scratch + "/checkpoints"));
  int64_t step = 0;
  if (!flags.run_dir.empty()) {
    // The export has the run's own tokenizer, and any adapter is merged into it.
    ASSIGN_OR_RETURN(step, ExportModel(flags.run_dir, scratch + "/model", {}));
    overrides.insert(overrides.end(),
                     {"model.from=" + ToJsonLine(scratch + "/model"), "lora=null"});
    RETURN_IF_ERROR(FollowRun(flags, overrides));
  }
  RETURN_IF_ERROR(FetchHubModel(flags.job, scratch, overrides));
  ASSIGN_OR_RETURN(int code, TokenizeForJob(flags.job, scratch, overrides));
  if (code != kExitDone) return code;
  ASSIGN_OR_RETURN(const JobFile file, LoadJobFile(flags.job, overrides));
  // The first source alone may be too short to pass for training data.
  if (const v1::DataSpec& data = file.spec.data(); data.validation_share() == 0)
    overrides.push_back("data.train=" + ToJsonLine(std::vector(data.validation().begin(),
                                                               data.validation().end())));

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
  Print(result, step, flags.json);
  return kExitDone;
}

}  // namespace lockstep
