#include "coordinator/server/resume.h"

#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include <climits>
#include <random>

#include "absl/strings/str_format.h"
#include "absl/time/clock.h"
#include "base/error.h"
#include "base/log.h"
#include "base/status_macros.h"
#include "checkpoint/manifest.h"
#include "coordinator/server/checkpoint_store.h"
#include "job/job_changes.h"
#include "storage/local_storage.h"

namespace lockstep {
namespace {

namespace fs = std::filesystem;

absl::Status CreateWritableFolder(const fs::path& folder, std::string_view setting) {
  const absl::Status created = CreateFolders(folder);
  if (!created.ok()) return BadInput(created.message(), ". Change ", setting, ".");
  if (access(folder.c_str(), W_OK) != 0)
    return BadInput(folder.string(), ": is not writable. Change ", setting, ".");
  return absl::OkStatus();
}

absl::StatusOr<Descriptor> Lock(const RunFolder& folder, absl::Duration timeout) {
  RETURN_IF_ERROR(CreateWritableFolder(folder.path, "--run-dir"));
  Descriptor lock(open(folder.lock().c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0666));
  for (const absl::Time deadline = absl::Now() + timeout;;
       absl::SleepFor(absl::Milliseconds(100))) {
    if (lock.get() >= 0 && flock(lock.get(), LOCK_EX | LOCK_NB) == 0) return lock;
    if (errno != EWOULDBLOCK) return absl::ErrnoToStatus(errno, folder.lock().string());
    if (absl::Now() >= deadline) break;
  }
  return BadInput(folder.path.string(),
                  ": another coordinator is using this run folder. Stop it, or change --run-dir.");
}

// Sets up a run whose record is empty. Checkpoints without a record are refused unless `adopt` is
// set, since a run must never silently start again from step 1.
absl::Status BeginOrAdopt(const RunFolder& folder, bool adopt, Run::Setup& setup) {
  setup.run_id = absl::StrFormat("%08x", std::random_device()());
  const fs::path root = setup.checkpoint_root;
  ASSIGN_OR_RETURN(const std::vector<std::string> names, ListCheckpoints(LocalStorage(), root));
  if (names.empty() && !adopt) return absl::OkStatus();
  if (!adopt) {
    return BadInput(root.string(), ": holds checkpoints, but ", folder.path.string(),
                    " has no record of them. Go on from the newest with --adopt-checkpoint, or "
                    "begin a new run with another ",
                    setup.job.spec().checkpoint().dir().empty() ? "--run-dir." : "checkpoint.dir.");
  }
  for (const std::string& name : names) {
    const absl::StatusOr<v1::Manifest> manifest = ReadWholeCheckpoint(LocalStorage(), root / name);
    // After any other error the checkpoint may be whole, and to adopt an older one would lose
    // steps.
    if (ClassOf(manifest.status()) == ErrorClass::kCorruption) {
      Log(manifest.status().message());
      continue;
    }
    RETURN_IF_ERROR(manifest.status());
    ASSIGN_OR_RETURN(setup.job_changes,
                     ChangesOnResume(manifest->job(), setup.job, manifest->step()));
    *setup.state.mutable_gpu_choices() = manifest->gpu_choices();
    CarryGpuArithmetic(manifest->job(), setup.job, *setup.state.mutable_gpu_choices());
    v1::Checkpoint& adopted = setup.adopted.emplace();
    adopted.set_name(name);
    adopted.set_step(manifest->step());
    adopted.set_adam_count(manifest->adam_count());
    *adopted.mutable_scaler() = manifest->scaler();
    return absl::OkStatus();
  }
  return BadInput(
      root.string(),
      ": has no whole checkpoint to adopt. Restore one from a copy, or use a new --run-dir.");
}

// A record that was put back from a copy would prune the checkpoints that it does not know.
absl::Status RefuseStaleRecord(const RunFolder& folder, const Record::Header& stored,
                               const fs::path& root) {
  ASSIGN_OR_RETURN(const std::vector<std::string> names, ListCheckpoints(LocalStorage(), root));
  for (const std::string& name : names) {
    const CheckpointLabel label = *ParseCheckpointFolderName(name);
    if (label.run_id != stored.run_id || label.step <= stored.state.totals().steps()) continue;
    return BadInput(
        folder.record().string(), ": is older than the checkpoint ", (root / name).string(),
        ". Restore the newer record, or move this one away and give --adopt-checkpoint.");
  }
  return absl::OkStatus();
}

// A copy of a run folder has the same run id and a lock of its own, so it would prune the
// original's checkpoints in a shared `checkpoint.dir`. A file there names the run folder that owns
// them.
absl::Status ClaimSharedCheckpoints(const RunFolder& folder, const Run::Setup& setup) {
  std::error_code ignored;
  const fs::path claim = fs::path(setup.checkpoint_root) / (".owner-" + setup.run_id);
  const RunFolder owner = {ReadFile(claim, PATH_MAX).value_or("")};
  if (!owner.path.empty() && !fs::equivalent(owner.path, folder.path, ignored)) {
    const absl::StatusOr<Record> record = Record::OpenToRead(owner);
    const absl::StatusOr<Record::Header> header =
        record.ok() ? record->ReadHeader() : record.status();
    if (header.ok() && header->run_id == setup.run_id &&
        fs::equivalent(owner.checkpoints(header->job.spec()), setup.checkpoint_root, ignored)) {
      return BadInput(folder.path.string(), ": is a copy of ", owner.path.string(),
                      ", whose checkpoints are in ", setup.checkpoint_root,
                      ". Copy those too, and change checkpoint.dir.");
    }
  }
  const fs::path ours = fs::canonical(folder.path, ignored);
  return owner.path == ours ? absl::OkStatus() : WriteFileAtomically(claim, ours.native());
}

// Sets up a run from its record, if the job's changes allow that. A run that failed or was stopped
// loses its outcome here, and so goes on.
absl::Status Resume(Record::Header stored, Run::Setup& setup) {
  const int64_t last_step = stored.state.head().decision().step();
  const std::optional<v1::Outcome> outcome =
      stored.state.has_finish() ? std::optional(stored.state.finish().outcome()) : std::nullopt;
  setup.run_id = stored.run_id;
  // Before the first step any key may change, so that a job that the workers refused can be mended.
  if (last_step == 0 && stored.state.totals().steps() == 0) {
    if (stored.job.SerializeAsString() != setup.job.SerializeAsString()) {
      stored.state = {};
      stored.membership.clear_ranks();
    }
  } else {
    ASSIGN_OR_RETURN(setup.job_changes, ChangesOnResume(stored.job, setup.job, last_step));
    CarryGpuArithmetic(stored.job, setup.job, *stored.state.mutable_gpu_choices());
  }
  if (outcome == v1::OUTCOME_DIVERGED && !setup.job_changes.empty()) {
    return BadInput(setup.job_changes.front(), ", but the run diverged at step ", last_step,
                    ". Export an earlier checkpoint, and begin a new run from it.");
  }

  bool over = outcome == v1::OUTCOME_DIVERGED;
  if (outcome == v1::OUTCOME_DONE && setup.job.spec().steps() == last_step) {
    // The run is done unless its final checkpoint is damaged. One that cannot be read may be whole.
    const auto& all = stored.checkpoints.checkpoints();
    if (!all.empty()) {
      const fs::path last = fs::path(setup.checkpoint_root) / all.rbegin()->name();
      over = ClassOf(ReadWholeCheckpoint(LocalStorage(), last).status()) != ErrorClass::kCorruption;
    }
  }
  if (outcome && !over) {
    stored.state.clear_finish();
    stored.membership.clear_ranks();
  }
  setup.state = std::move(stored.state);
  setup.membership = std::move(stored.membership);
  setup.checkpoints = std::move(stored.checkpoints);
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<OpenedRun> OpenRun(const RunFolder& folder, const v1::ResolvedJob& job, bool adopt,
                                  absl::Duration lock_timeout) {
  Run::Setup setup = {.job = job, .checkpoint_root = fs::absolute(folder.checkpoints(job.spec()))};
  ASSIGN_OR_RETURN(Descriptor lock, Lock(folder, lock_timeout));
  ASSIGN_OR_RETURN(Record record, Record::OpenToWrite(folder));
  ASSIGN_OR_RETURN(Record::Header stored, record.ReadHeader());
  RETURN_IF_ERROR(RefuseStaleRecord(folder, stored, setup.checkpoint_root));
  RETURN_IF_ERROR(stored.run_id.empty() ? BeginOrAdopt(folder, adopt, setup)
                                        : Resume(std::move(stored), setup));
  RETURN_IF_ERROR(CreateWritableFolder(setup.checkpoint_root, "checkpoint.dir"));
  if (!job.spec().checkpoint().dir().empty())
    RETURN_IF_ERROR(ClaimSharedCheckpoints(folder, setup));
  return OpenedRun{std::move(lock), std::move(record), std::move(setup)};
}

}  // namespace lockstep
