#include "coordinator/server/resume.h"

#include <unistd.h>

#include "absl/strings/strip.h"
#include "absl/time/clock.h"
#include "base/error.h"
#include "base/log.h"
#include "base/retry.h"
#include "base/status_macros.h"
#include "checkpoint/checkpoint_storage.h"
#include "checkpoint/copy.h"
#include "checkpoint/listing.h"
#include "checkpoint/manifest.h"
#include "coordinator/record/run_lock.h"
#include "coordinator/record/tally.h"
#include "coordinator/server/carry_over.h"
#include "job/external.h"
#include "job/job_file.h"
#include "storage/address.h"
#include "storage/file_error.h"
#include "tokenizer/companions.h"

namespace lockstep {
namespace {

namespace fs = std::filesystem;

// Turns the failure to use a folder into bad input, since the user has just named it in `setting`.
absl::Status RefuseFolder(const absl::Status& failure, std::string_view setting) {
  return BadInput(absl::StripSuffix(failure.message(), "."), ". To use another folder, change ",
                  setting, ".");
}

absl::Status CreateWritableFolder(const fs::path& folder, std::string_view setting) {
  absl::Status created = CreateFolders(folder);
  if (IsPassing(created)) return created;
  if (!created.ok()) return RefuseFolder(created, setting);
  if (access(folder.c_str(), W_OK | X_OK) != 0)
    return RefuseFolder(IoError(errno, folder, "be written"), setting);
  return absl::OkStatus();
}

absl::Status RefuseNetworkFolder(const fs::path& folder) {
  if (const std::string_view kind = NetworkFileSystemOf(folder); !kind.empty()) {
    return BadInput(folder.string(), ": is on ", kind,
                    ", where the record is not safe. Put --run-dir on a local or block disk, and "
                    "name the shared one in checkpoint.dir.");
  }
  return absl::OkStatus();
}

// Returns `path`, or else the nearest folder above it, in which it would be created.
fs::path NearestExisting(fs::path path) {
  std::error_code ignored;
  path = fs::absolute(path, ignored);
  while (!fs::exists(path, ignored) && path.has_relative_path()) path = path.parent_path();
  return path;
}

absl::Status RequireWritable(const fs::path& path, std::string_view setting) {
  const fs::path existing = NearestExisting(path);
  if (access(existing.c_str(), W_OK) == 0) return absl::OkStatus();
  return RefuseFolder(IoError(errno, existing, "be written"), setting);
}

absl::StatusOr<Descriptor> Lock(const RunFolder& folder, absl::Duration timeout) {
  RETURN_IF_ERROR(CreateWritableFolder(folder.path, "--run-dir"));
  RETURN_IF_ERROR(RefuseNetworkFolder(folder.path));
  for (const absl::Time deadline = absl::Now() + timeout;;
       absl::SleepFor(absl::Milliseconds(100))) {
    absl::StatusOr<std::optional<RunLock>> taken = TryToLock(folder);
    if (ClassOf(taken.status()) == ErrorClass::kJob)
      return RefuseFolder(taken.status(), "--run-dir");
    RETURN_IF_ERROR(taken.status());
    if (*taken) return std::move((*taken)->lock);
    if (absl::Now() >= deadline) break;
  }
  return BadInput(folder.path.string(),
                  ": another coordinator is using this run folder. Stop it, or change --run-dir.");
}

// Sets up a run whose record is empty. Checkpoints without a record are refused unless `adopt` is
// set, since a run must never silently start again from step 1.
absl::Status BeginOrAdopt(Storage& storage, const RunFolder& folder, bool adopt,
                          Run::Setup& setup) {
  setup.run_id = NewRunId();
  const fs::path root = setup.checkpoint_root;
  ASSIGN_OR_RETURN(const std::vector<std::string> names, ListCheckpoints(storage, root));
  if (names.empty() && !adopt) return absl::OkStatus();
  if (!adopt) {
    return BadInput(root.string(), ": holds checkpoints, but ", folder.path.string(),
                    " has no record of them. Go on from the newest with --adopt-checkpoint, or "
                    "begin a new run with another ",
                    setup.job.spec().checkpoint().dir().empty() ? "--run-dir." : "checkpoint.dir.");
  }
  for (const std::string& name : names) {
    absl::StatusOr<v1::Manifest> manifest =
        ReadAgainIfDamaged([&] { return ReadWholeCheckpoint(storage, root / name); });
    // After any other error the checkpoint may be whole, and to adopt an older one would lose
    // steps.
    if (ClassOf(manifest.status()) == ErrorClass::kCorruption) {
      Log(manifest.status().message());
      continue;
    }
    RETURN_IF_ERROR(manifest.status());
    ASSIGN_OR_RETURN(setup.job_changes, CarryOver(*manifest, setup.job));
    *setup.state.mutable_gpu_choices() = manifest->gpu_choices();
    v1::Checkpoint& adopted = setup.adopted.emplace();
    adopted.set_name(name);
    adopted.set_step(manifest->step());
    adopted.set_batch(manifest->batch());
    adopted.set_adam_count(manifest->adam_count());
    *adopted.mutable_scaler() = manifest->scaler();
    return absl::OkStatus();
  }
  return BadInput(
      root.string(),
      ": has no whole checkpoint to adopt. Restore one from a copy, or use a new --run-dir.");
}

// Sets up a run from its record, if the job's changes allow that. A run that failed or was stopped
// loses its outcome here, and so goes on.
absl::Status Resume(Storage& storage, Record::Header stored, Run::Setup& setup) {
  const int64_t last_step = stored.state.head().decision().step();
  const std::optional<v1::Outcome> outcome =
      stored.state.has_finish() ? std::optional(stored.state.finish().outcome()) : std::nullopt;
  setup.run_id = stored.run_id;
  ASSIGN_OR_RETURN(setup.job_changes, CarryOver(stored, setup.job));
  setup.job_is_stored = stored.job.SerializeAsString() == setup.job.SerializeAsString();

  bool over = outcome == v1::OUTCOME_DIVERGED && !RevivesDiverged(stored, setup.job);
  if (outcome == v1::OUTCOME_DONE && setup.job.spec().steps() == last_step &&
      stored.state.interventions().empty()) {
    // The run is done unless its final checkpoint is damaged. One that cannot be read may be whole.
    const auto& all = stored.checkpoints.checkpoints();
    if (!all.empty()) {
      const fs::path last = fs::path(setup.checkpoint_root) / all.rbegin()->name();
      over = ClassOf(ReadWholeCheckpoint(storage, last).status()) != ErrorClass::kCorruption;
    }
  }
  if (outcome && !over) {
    stored.state.clear_finish();
    stored.membership.clear_ranks();
    stored.membership.clear_former_hosts();
  }
  setup.state = std::move(stored.state);
  setup.membership = std::move(stored.membership);
  setup.checkpoints = std::move(stored.checkpoints);
  return absl::OkStatus();
}

// Begins or resumes an external run, which keeps any outcome until ranks come again.
absl::Status OpenExternal(const CoordinatorOptions& options, Record::Header stored,
                          Run::Setup& setup) {
  if (options.adopt_checkpoint)
    return NotForExternal("--adopt-checkpoint", "Have the program load the scaler's state.");
  setup.run_id = stored.run_id.empty() ? NewRunId() : stored.run_id;
  if (stored.run_id.empty()) return absl::OkStatus();
  ASSIGN_OR_RETURN(setup.job_changes, CarryOver(stored, setup.job));
  setup.job_is_stored = stored.job.SerializeAsString() == setup.job.SerializeAsString();
  setup.state = std::move(stored.state);
  setup.membership = std::move(stored.membership);
  return absl::OkStatus();
}

// Checks the storage of a run that no worker is waiting for. `used` is whether it has trained with
// it.
absl::Status OpenStorageNow(const StorageChecks& checks, const Run::Setup& setup, bool used) {
  const auto open = [&]() -> absl::Status {
    RETURN_IF_ERROR(checks.RequireCheckpoints(setup.checkpoints));
    if (used && setup.checkpoints.checkpoints().empty()) RETURN_IF_ERROR(checks.RequireTheRun());
    RETURN_IF_ERROR(checks.RefuseStaleRecord());
    // Only the run folder may be touched without a deadline.
    if (!checks.named_by_job) RETURN_IF_ERROR(CreateWritableFolder(checks.root, "checkpoint.dir"));
    absl::Status claimed = checks.Claim();
    if (ClassOf(claimed) != ErrorClass::kHost) return claimed;
    // A run that is over writes nothing more, so its storage may have been made read-only.
    if (setup.state.has_finish()) return absl::OkStatus();
    if (IsS3Address(setup.checkpoint_root)) return claimed;
    return RefuseFolder(claimed, "checkpoint.dir");
  };
  absl::Status opened = Retry(RetryPatience(setup.job.spec().faults()), open);
  return ClassOf(opened) == ErrorClass::kHost ? BadInput(opened.message()) : opened;
}

// `lockstep fork` cannot know where the fork's job will keep its checkpoints.
absl::Status BringCheckpointOfFork(const fs::path& from, Storage& storage,
                                   const Run::Setup& setup) {
  const fs::path root = setup.checkpoint_root;
  const std::unique_ptr<Storage> source = CheckpointStorage(from, setup.job.spec().faults());
  for (const v1::Checkpoint& one : setup.checkpoints.checkpoints()) {
    ASSIGN_OR_RETURN(const bool there, storage.Exists(root / one.name() / kManifestName));
    if (there) continue;
    RETURN_IF_ERROR(
        CopyCheckpoint(*source, from / one.name(), storage, root / one.name(), setup.run_id)
            .status());
  }
  return absl::OkStatus();
}

// A run follows checkpoint.dir only to where its checkpoints are.
absl::Status ForeseeMove(const StorageChecks& checks, const Record::Header& stored) {
  std::error_code ignored;
  const bool saves_when_stopped = stored.state.totals().steps() > 0 && !stored.state.has_finish() &&
                                  fs::exists(checks.folder.endpoints(), ignored);
  if (saves_when_stopped && stored.checkpoints.checkpoints().empty()) {
    return BadInput(checks.root.string(),
                    ": will lack the checkpoint that the run writes as it stops. Run `lockstep "
                    "stop` first, and copy any checkpoints there.");
  }
  const absl::Status found = checks.RequireCheckpoints(stored.checkpoints);
  return ClassOf(found) == ErrorClass::kHost ? BadInput(found.message()) : found;
}

}  // namespace

absl::StatusOr<std::vector<std::string>> ForeseeOpening(const CoordinatorOptions& options,
                                                        const Record::Header& stored) {
  const RunFolder& folder = options.folder;
  const v1::JobSpec& spec = options.job.spec();
  const std::string& named = spec.checkpoint().dir();
  RETURN_IF_ERROR(RefuseNetworkFolder(NearestExisting(folder.path)));
  RETURN_IF_ERROR(RequireWritable(folder.path, "--run-dir"));
  RETURN_IF_ERROR(RequireWritable(folder.lock(), "--run-dir"));

  Run::Setup setup = {.job = options.job, .checkpoint_root = folder.checkpoints(spec)};
  if (IsExternal(spec)) {
    RETURN_IF_ERROR(OpenExternal(options, stored, setup));
    return setup.job_changes;
  }
  const std::unique_ptr<Storage> storage = CheckpointStorage(setup.checkpoint_root, spec.faults());
  if (stored.run_id.empty()) {
    RETURN_IF_ERROR(BeginOrAdopt(*storage, folder, options.adopt_checkpoint, setup));
  } else {
    RETURN_IF_ERROR(Resume(*storage, stored, setup));
    const StorageChecks checks = {*storage,    folder,        setup.checkpoint_root,
                                  /*mark=*/"", stored.run_id, !named.empty()};
    if (named != stored.job.spec().checkpoint().dir() && !IsNewFork(stored))
      RETURN_IF_ERROR(ForeseeMove(checks, stored));
    RETURN_IF_ERROR(checks.RefuseStaleRecord());
  }
  if (!IsS3Address(named) && !setup.state.has_finish())
    RETURN_IF_ERROR(RequireWritable(setup.checkpoint_root, "checkpoint.dir"));
  return setup.job_changes;
}

absl::StatusOr<OpenedRun> OpenRun(const CoordinatorOptions& options) {
  const RunFolder& folder = options.folder;
  const v1::JobSpec& spec = options.job.spec();
  const bool named = !spec.checkpoint().dir().empty();
  Run::Setup setup = {
      .job = options.job,
      .run_dir = fs::absolute(folder.path),
      .checkpoint_root = named ? folder.checkpoints(spec) : fs::absolute(folder.checkpoints(spec)),
      .new_workers = options.new_workers,
      .one_host = options.one_host,
      .hosts = options.hosts,
      .linger = options.linger};
  std::unique_ptr<Storage> storage = CheckpointStorage(setup.checkpoint_root, spec.faults());
  ASSIGN_OR_RETURN(Descriptor lock, Lock(folder, options.lock_timeout));
  const absl::Duration patience = RetryPatience(spec.faults());
  const bool had_record = access(folder.record().c_str(), F_OK) == 0;
  ASSIGN_OR_RETURN(Record record, Retry(patience, [&] { return Record::OpenToWrite(folder); }));
  // To verify a record takes as long as to read it, so that is done only with a reason.
  if (access(folder.damage_note().c_str(), F_OK) == 0) {
    RETURN_IF_ERROR(record.Verify());
    unlink(folder.damage_note().c_str());
  }
  ASSIGN_OR_RETURN(Record::Header stored, Retry(patience, [&] { return record.ReadHeader(); }));
  if (had_record && !options.adopt_checkpoint)
    setup.lost_steps = DescribeLostSteps(folder, ReadTally(folder), stored.state);
  if (IsExternal(spec)) {
    RETURN_IF_ERROR(OpenExternal(options, std::move(stored), setup));
    return OpenedRun{std::move(lock), std::move(record), nullptr, std::move(setup), std::nullopt};
  }

  const bool same_storage =
      !stored.run_id.empty() && stored.job.spec().checkpoint().dir() == spec.checkpoint().dir();
  const bool used_storage = same_storage && stored.state.totals().steps() > 0;
  const bool under_way = same_storage && !stored.state.has_finish() && !options.new_workers;
  if (stored.run_id.empty()) {
    RETURN_IF_ERROR(Retry(
        patience, [&] { return BeginOrAdopt(*storage, folder, options.adopt_checkpoint, setup); }));
  } else {
    const bool moves_fork = IsNewFork(stored) && !same_storage;
    const fs::path old_root = folder.checkpoints(stored.job.spec());
    RETURN_IF_ERROR(Resume(*storage, std::move(stored), setup));
    if (moves_fork) RETURN_IF_ERROR(BringCheckpointOfFork(old_root, *storage, setup));
  }
  // On one host, nothing in the run folder can be missing for a worker alone.
  if (named || !options.one_host)
    setup.storage_mark = setup.checkpoint_root + "/" + MarkName(setup.run_id);

  const StorageChecks checks = {*storage,           folder,       setup.checkpoint_root,
                                setup.storage_mark, setup.run_id, named};
  // Workers may be waiting for a run that is under way, so its storage is checked as it is served.
  setup.storage_open = !under_way;
  if (!under_way) RETURN_IF_ERROR(OpenStorageNow(checks, setup, used_storage));
  if (!under_way)
    RETURN_IF_ERROR(Retry(patience, [&] { return KeepCompanions(setup.job, folder.path); }));
  return OpenedRun{std::move(lock), std::move(record), std::move(storage), std::move(setup),
                   checks};
}

}  // namespace lockstep
