#include "coordinator/resume.h"

#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include <random>

#include "absl/strings/str_format.h"
#include "base/command_line.h"
#include "base/exit_code.h"
#include "base/status_macros.h"
#include "coordinator/checkpoint_store.h"
#include "job/checkpoint.h"
#include "job/job_changes.h"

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

absl::StatusOr<Descriptor> Lock(const RunFolder& folder) {
  RETURN_IF_ERROR(CreateWritableFolder(folder.path, "--run-dir"));
  Descriptor lock(open(folder.lock().c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0666));
  if (lock.get() >= 0 && flock(lock.get(), LOCK_EX | LOCK_NB) == 0) return lock;
  if (errno != EWOULDBLOCK) return absl::ErrnoToStatus(errno, folder.lock().string());
  return BadInput(folder.path.string(),
                  ": another coordinator is using this run folder. Stop it, or change --run-dir.");
}

// A run never silently starts again from step 1.
absl::Status BeginOrAdopt(const RunFolder& folder, bool adopt, Run::Setup& setup) {
  setup.run_id = absl::StrFormat("%08x", std::random_device()());
  const fs::path root = setup.checkpoint_root;
  const std::vector<std::string> names = ListCheckpoints(root);
  if (names.empty() && !adopt) return absl::OkStatus();
  if (!adopt) {
    return BadInput(root.string(), ": holds checkpoints, but ", folder.path.string(),
                    " has no record of them. Go on from the newest with --adopt-checkpoint, or "
                    "begin a new run with another ",
                    setup.job.spec().checkpoint().dir().empty() ? "--run-dir." : "checkpoint.dir.");
  }
  for (const std::string& name : names) {
    const absl::StatusOr<v1::Manifest> manifest = ReadWholeCheckpoint(root / name);
    if (!manifest.ok()) {
      Say(manifest.status().message());
      continue;
    }
    ASSIGN_OR_RETURN(setup.job_changes,
                     ChangesOnResume(manifest->job(), setup.job, manifest->step()));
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

absl::Status Resume(Record::Header stored, Run::Setup& setup) {
  const int64_t last_step = stored.state.head().decision().step();
  const std::optional<v1::Outcome> outcome =
      stored.state.has_finish() ? std::optional(stored.state.finish().outcome()) : std::nullopt;
  setup.run_id = stored.run_id;
  // Before its first step a run is bound to nothing, so that a job that was refused can be mended.
  if (last_step == 0 && stored.state.totals().steps() == 0) {
    if (stored.job.SerializeAsString() != setup.job.SerializeAsString()) {
      stored.state = {};
      stored.membership.clear_ranks();
    }
  } else {
    ASSIGN_OR_RETURN(setup.job_changes, ChangesOnResume(stored.job, setup.job, last_step));
  }
  if (outcome == v1::OUTCOME_DIVERGED && !setup.job_changes.empty()) {
    return BadInput(setup.job_changes.front(), ", but the run diverged at step ", last_step,
                    ". Export an earlier checkpoint, and begin a new run from it.");
  }

  bool over = outcome == v1::OUTCOME_DIVERGED;
  if (outcome == v1::OUTCOME_DONE && setup.job.spec().steps() == last_step) {
    // The run is done for as long as it has its final checkpoint.
    const auto& all = stored.checkpoints.checkpoints();
    over = !all.empty() &&
           ReadWholeCheckpoint(fs::path(setup.checkpoint_root) / all.rbegin()->name()).ok();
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

absl::StatusOr<OpenedRun> OpenRun(const RunFolder& folder, const v1::ResolvedJob& job, bool adopt) {
  Run::Setup setup = {.job = job, .checkpoint_root = fs::absolute(folder.checkpoints(job.spec()))};
  ASSIGN_OR_RETURN(Descriptor lock, Lock(folder));
  ASSIGN_OR_RETURN(Record record, Record::OpenToWrite(folder));
  ASSIGN_OR_RETURN(Record::Header stored, record.ReadHeader());
  RETURN_IF_ERROR(stored.run_id.empty() ? BeginOrAdopt(folder, adopt, setup)
                                        : Resume(std::move(stored), setup));
  RETURN_IF_ERROR(CreateWritableFolder(setup.checkpoint_root, "checkpoint.dir"));
  return OpenedRun{std::move(lock), std::move(record), std::move(setup)};
}

}  // namespace lockstep
