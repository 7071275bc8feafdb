// `lockstep fork` makes a new run folder from a checkpoint of another run, which it only reads.
#include <unistd.h>

#include <iostream>
#include <set>

#include "absl/cleanup/cleanup.h"
#include "absl/time/clock.h"
#include "base/error.h"
#include "base/exit_code.h"
#include "base/status_macros.h"
#include "base/text.h"
#include "checkpoint/checkpoint_storage.h"
#include "checkpoint/copy.h"
#include "checkpoint/hold.h"
#include "cli/verbs/choose_checkpoint.h"
#include "cli/verbs/verbs.h"
#include "job/job_file.h"
#include "job/job_paths.h"
#include "storage/file.h"
#include "storage/file_error.h"
#include "storage/file_system.h"
#include "storage/local_storage.h"
#include "tokenizer/companions.h"

namespace lockstep {
namespace {

namespace fs = std::filesystem;

// The parent's job, with what `lockstep set` can change as it was at the checkpoint.
v1::ResolvedJob JobOfFork(const Record::Header& parent, const v1::Manifest& manifest,
                          const v1::StepRecord& head) {
  v1::ResolvedJob job = parent.job;
  v1::JobSpec& spec = *job.mutable_spec();
  v1::DataSpec data = spec.data();
  *data.mutable_skip() = manifest.job().spec().data().skip();
  *data.mutable_weights() = manifest.job().spec().data().weights();
  spec = manifest.job().spec();
  *spec.mutable_data() = std::move(data);
  spec.mutable_checkpoint()->clear_dir();
  *job.mutable_amendments() = manifest.job().amendments();
  job.mutable_fork()->set_batch(LastBatchUsed(parent.job, head));
  job.mutable_fork()->set_parent(parent.run_id);
  job.mutable_fork()->set_step(manifest.step());
  return job;
}

v1::RunState StateOfFork(const v1::RunState& parent, const v1::Manifest& manifest,
                         const v1::StepRecord& head) {
  v1::RunState state;
  *state.mutable_head() = head;
  *state.mutable_gpu_choices() = manifest.gpu_choices();
  *state.mutable_passed_over() = parent.passed_over();
  v1::Totals& totals = *state.mutable_totals();
  totals.set_steps(manifest.step());
  totals.set_checkpoint_step(manifest.step());
  totals.set_checkpoint_unix_micros(absl::ToUnixMicros(absl::Now()));
  (*totals.mutable_events())[v1::Event::KIND_FORK] = 1;
  state.mutable_guard()->set_verified_step(manifest.step());
  // A kick that the parent has rolled back is in none of its rows, and so must not strike the fork.
  if (CountOf(v1::Event::KIND_ROLLBACK, parent.totals()) > 0)
    state.mutable_guard()->mutable_drills()->set_decided_step(
        parent.guard().drills().decided_step());
  return state;
}

int64_t TimesGoneBack(const v1::RunState& state) {
  return CountOf(v1::Event::KIND_ROLLBACK, state.totals()) +
         CountOf(v1::Event::KIND_MISMATCH, state.totals());
}

// The same files may give other tokens on another day or under another release, and the hub may
// have a newer model. So the fork gets what `lockstep train` has fetched and prepared for its
// parent.
absl::Status CopyPreparedInputs(const v1::ResolvedJob& job, const RunFolder& run,
                                const RunFolder& fork) {
  std::set<fs::path> used = {"hub"};
  for (const auto* files : {&job.train_files(), &job.validation_files()}) {
    for (const v1::Fingerprint& file : *files) used.insert(fs::path(file.path()).stem());
  }
  std::error_code error;
  if (!fs::exists(run.path / "data", error)) return absl::OkStatus();
  RETURN_IF_ERROR(CreateFolders(fork.path / "data"));
  for (fs::directory_iterator entry(run.path / "data", error), end; !error && entry != end;
       entry.increment(error)) {
    if (!used.contains(entry->path().stem())) continue;
    fs::copy(entry->path(), fork.path / "data" / entry->path().filename(),
             fs::copy_options::recursive | fs::copy_options::copy_symlinks, error);
    if (error) break;
  }
  return error ? IoError(error.value(), run.path / "data", "be copied") : absl::OkStatus();
}

// Fills the empty folder `fork`, and returns the step that it begins after.
absl::StatusOr<int64_t> Fork(const RunFolder& run, StepChoice choice, const RunFolder& fork) {
  ASSIGN_OR_RETURN(const Record record, Record::OpenToRead(run));
  ASSIGN_OR_RETURN(const Record::Header parent, record.ReadHeader());
  const fs::path root = run.checkpoints(parent.job.spec());
  const std::unique_ptr<Storage> storage = CheckpointStorage(root, DefaultJobSpec().faults());
  Hold hold(*storage, root);
  ASSIGN_OR_RETURN(const std::vector<std::string> names, ChooseInRun(run, choice));
  hold.Narrow(names.front());

  const std::string run_id = NewRunId();
  v1::Checkpoint checkpoint;
  checkpoint.set_step(ParseCheckpointFolderName(names.front()).value_or(CheckpointLabel()).step);
  checkpoint.set_name(CheckpointFolderName(checkpoint.step(), run_id, /*generation=*/0));
  const absl::StatusOr<v1::Manifest> manifest =
      CopyCheckpoint(*storage, root / names.front(), LocalStorage(),
                     fork.checkpoints(v1::JobSpec()) / checkpoint.name(), run_id);
  if (ClassOf(manifest.status()) == ErrorClass::kCorruption)
    return BadInput(manifest.status().message(),
                    " Name another --step, or restore it from a copy.");
  RETURN_IF_ERROR(manifest.status());
  checkpoint.set_adam_count(manifest->adam_count());
  checkpoint.set_batch(manifest->batch());
  *checkpoint.mutable_scaler() = manifest->scaler();

  ASSIGN_OR_RETURN(Record copy, Record::OpenToWrite(fork));
  RETURN_IF_ERROR(copy.CopySteps(record, checkpoint.step()));
  ASSIGN_OR_RETURN(const v1::RunState now, record.ReadState());
  if (TimesGoneBack(now) > TimesGoneBack(parent.state))
    return PassingError(run.path.string(), ": went back while it was read. Try again.");
  ASSIGN_OR_RETURN(const std::optional<v1::StepRecord> row, copy.FindStep(checkpoint.step()));
  const v1::StepRecord head = row.value_or(RowOf(checkpoint));

  Writes writes = {.job = JobOfFork(parent, *manifest, head),
                   .state = StateOfFork(parent.state, *manifest, head)};
  *writes.checkpoints.emplace().add_checkpoints() = checkpoint;
  v1::Event& event = writes.events.emplace_back();
  event.set_kind(v1::Event::KIND_FORK);
  event.set_unix_micros(absl::ToUnixMicros(absl::Now()));
  event.set_step(checkpoint.step());
  event.set_message(
      Printable(absl::StrCat("forked from step ", checkpoint.step(), " of run ", parent.run_id,
                             " in ", fs::absolute(run.path).string())));
  RETURN_IF_ERROR(CopyPreparedInputs(parent.job, run, fork));
  RETURN_IF_ERROR(KeepCompanions(parent.job, fork.path, run.path));
  RETURN_IF_ERROR(copy.Write(run_id, writes));
  return checkpoint.step();
}

}  // namespace

absl::StatusOr<int> ForkVerb(CommandLine& line) {
  std::string from, to, step_text;
  line.AddArgument("DIR", &from);
  line.AddArgument("NEW", &to);
  line.AddText("step", "N|best", &step_text, "the checkpoint to begin from (the newest)");
  RETURN_IF_ERROR(line.Parse());

  ASSIGN_OR_RETURN(const StepChoice choice, StepChoice::Parse(step_text));
  RETURN_IF_ERROR(CheckLocalFolder("NEW", to));
  RETURN_IF_ERROR(ChooseInRun({from}, choice).status());
  std::error_code ignored;
  fs::path target = fs::weakly_canonical(fs::absolute(to), ignored);
  if (!target.has_filename()) target = target.parent_path();
  if (fs::exists(target, ignored) &&
      !(fs::is_directory(target, ignored) && fs::is_empty(target, ignored)))
    return BadInput(to, ": already exists, and is not an empty folder. Name a new one.");

  // The fork gets its name only once it is whole.
  const fs::path partial = absl::StrCat(target.string(), ".partial-", getpid());
  const absl::Cleanup remove_partial = [&] { fs::remove_all(partial, ignored); };
  if (const absl::Status created = CreateFolders(partial); !created.ok())
    return BadInput(created.message(), ". Name another folder.");
  ASSIGN_OR_RETURN(const int64_t step, Fork({from}, choice, {partial}));
  RETURN_IF_ERROR(LocalFileSystem().Rename(partial, target));
  RETURN_IF_ERROR(LocalFileSystem().SyncFolder(target.parent_path()));
  WarnIfUnhealthy({from}, step).IgnoreError();
  std::cout << "forked step " << step << " to " << Printable(to)
            << ". Start it with that --run-dir, and with any job for the same model.\n";
  return kExitDone;
}

}  // namespace lockstep
