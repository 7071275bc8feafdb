#include "coordinator/daemon.h"

#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include <chrono>
#include <cstring>
#include <random>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_format.h"
#include "base/exit_code.h"
#include "base/file.h"
#include "base/status_macros.h"
#include "coordinator/metrics.h"
#include "coordinator/record.h"
#include "coordinator/run.h"
#include "coordinator/streams.h"
#include "job/checkpoint.h"
#include "job/layout.h"
#include "nlohmann/json.hpp"

namespace lockstep {
namespace {

namespace fs = std::filesystem;

// Steady, so that setting the system's clock trips no deadline.
absl::Time Now() {
  return absl::UnixEpoch() + absl::FromChrono(std::chrono::steady_clock::now().time_since_epoch());
}

absl::Status CreateWritableFolder(const fs::path& folder, std::string_view setting) {
  const absl::Status created = CreateFolders(folder);
  if (!created.ok()) return BadInput(created.message(), ". Change ", setting, ".");
  if (access(folder.c_str(), W_OK) != 0)
    return BadInput(folder.string(), ": is not writable. Change ", setting, ".");
  return absl::OkStatus();
}

// The lock lasts as long as the descriptor, and so never outlives the process.
absl::StatusOr<Descriptor> Lock(const RunFolder& folder) {
  RETURN_IF_ERROR(CreateWritableFolder(folder.path, "--run-dir"));
  Descriptor lock(open(folder.lock().c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0666));
  if (lock.get() >= 0 && flock(lock.get(), LOCK_EX | LOCK_NB) == 0) return lock;
  if (errno != EWOULDBLOCK) return absl::ErrnoToStatus(errno, folder.lock().string());
  return BadInput(folder.path.string(),
                  ": another coordinator is using this run folder. Stop it, or change --run-dir.");
}

// A run never silently starts again from step 1.
absl::StatusOr<Record> OpenUnusedRecord(const RunFolder& folder) {
  std::error_code ignored;
  if (const fs::path own = folder.checkpoints({}); !fs::exists(folder.record(), ignored) &&
                                                   fs::exists(own, ignored) &&
                                                   !fs::is_empty(own, ignored)) {
    return BadInput(folder.path.string(),
                    ": holds checkpoints, but no record. Use a new --run-dir.");
  }
  ASSIGN_OR_RETURN(Record record, Record::OpenToWrite(folder));
  ASSIGN_OR_RETURN(const int64_t steps, record.LastStep());
  if (steps > 0) {
    return BadInput(folder.path.string(), ": already holds a run of ", steps,
                    " steps, and resuming is not implemented. Use a new --run-dir.");
  }
  return record;
}

class Daemon {
 public:
  Daemon(const Run::Setup& setup, Record record)
      : keep_(setup.job.spec().checkpoint().keep()),
        run_(setup, Now()),
        record_(std::move(record)),
        metrics_(WorldSize(setup.job.spec().parallel()), run_.last_step().scaler()) {}

  absl::Status Listen(const CoordinatorOptions& options) {
    ASSIGN_OR_RETURN(streams_, Streams::Listen(options.listen));
    ASSIGN_OR_RETURN(const HostPort metrics, metrics_.Serve(options.metrics_listen));
    const std::string workers = streams_->address().ToString();
    Say(absl::StrCat("listening on ", workers, ", metrics at http://", metrics.ToString(),
                     "/metrics"));
    const nlohmann::json endpoints = {
        {"pid", getpid()}, {"listen", workers}, {"metrics_listen", metrics.ToString()}};
    return WriteFileAtomically(options.folder.endpoints(), endpoints.dump() + "\n");
  }

  absl::StatusOr<int> Serve(const std::atomic<int>& signal) {
    while (!run_.finish()) {
      const std::vector<Streams::Event> events = streams_->Take(Run::kLongestTick / 5);
      events_taken_ = Now();
      if (signal != 0)
        run_.End(v1::OUTCOME_FAILED, absl::StrCat("stopped by a signal: ", strsignal(signal)));
      run_.Tick(events_taken_);
      for (const auto& [stream, message] : events) {
        message ? run_.OnMessage(stream, *message) : run_.OnStreamClosed(stream);
      }
      metrics_.SetWorkersConnected(run_.workers_connected());
      RETURN_IF_ERROR(CarryOutEffects());
    }
    Say(run_.finish()->message());
    return run_.finish()->outcome();
  }

 private:
  // A failed store ends the coordinator at once, so what was to follow it is never sent.
  absl::Status CarryOutEffects() {
    for (std::vector<Effect> effects; !(effects = run_.TakeEffects()).empty();) {
      for (Effect& effect : effects)
        RETURN_IF_ERROR(std::visit([&](auto& one) { return CarryOut(one); }, effect));
    }
    return absl::OkStatus();
  }

  absl::Status CarryOut(effect::Send& send) {
    streams_->Send(std::move(send));
    if (std::exchange(decision_unsent_, false)) metrics_.OnDecisionSent(Now() - events_taken_);
    return absl::OkStatus();
  }

  absl::Status CarryOut(const effect::StoreStep& store) {
    RETURN_IF_ERROR(record_.AddStep(store.step));
    metrics_.OnStep(store.step);
    decision_unsent_ = true;
    return absl::OkStatus();
  }

  absl::Status CarryOut(const effect::CommitCheckpoint& commit) {
    const fs::path folder = commit.folder;
    const absl::Status written = WriteManifest(folder, commit.manifest);
    if (written.ok()) {
      RETURN_IF_ERROR(record_.AddCheckpoint(commit.manifest.step(), folder.filename()));
      Say(absl::StrCat("checkpoint of step ", commit.manifest.step(), " in ", commit.folder));
      RETURN_IF_ERROR(Prune(folder.parent_path()));
    }
    run_.OnCheckpointCommitted(commit.manifest.step(), written);
    return written.ok() ? absl::OkStatus() : CarryOut(effect::DiscardCheckpoint{commit.folder});
  }

  static absl::Status CarryOut(const effect::DiscardCheckpoint& discard) {
    std::error_code error;
    fs::remove_all(discard.folder, error);
    if (error) Say(absl::StrCat("cannot remove ", discard.folder, ": ", error.message()));
    return absl::OkStatus();
  }

  static absl::Status CarryOut(const effect::Announce& announce) {
    Say(announce.message);
    return absl::OkStatus();
  }

  absl::Status CarryOut(const effect::StoreOutcome& store) {
    return record_.SetFinish(store.finish);
  }

  // The record forgets a checkpoint first, so it never lists one that is half deleted.
  absl::Status Prune(const fs::path& root) {
    ASSIGN_OR_RETURN(const std::vector<std::string> names, record_.CheckpointsNewestFirst());
    for (size_t i = keep_; i < names.size(); ++i) {
      RETURN_IF_ERROR(record_.RemoveCheckpoint(names[i]));
      RETURN_IF_ERROR(CarryOut(effect::DiscardCheckpoint{root / names[i]}));
    }
    return absl::OkStatus();
  }

  const int keep_;
  Run run_;
  Record record_;
  Metrics metrics_;
  std::unique_ptr<Streams> streams_;
  absl::Time events_taken_;
  bool decision_unsent_ = false;
};

}  // namespace

absl::StatusOr<int> RunCoordinator(const CoordinatorOptions& options,
                                   const std::atomic<int>& signal) {
  const v1::ResolvedJob& job = options.job;
  const Run::Setup setup = {
      .job = job,
      .run_id = absl::StrFormat("%08x", std::random_device()()),
      .checkpoint_root = fs::absolute(options.folder.checkpoints(job.spec()))};
  ASSIGN_OR_RETURN(const Descriptor lock, Lock(options.folder));
  ASSIGN_OR_RETURN(Record record, OpenUnusedRecord(options.folder));
  RETURN_IF_ERROR(CreateWritableFolder(setup.checkpoint_root, "checkpoint.dir"));
  RETURN_IF_ERROR(record.Begin(setup.run_id, job));

  Say(absl::StrCat("run ", setup.run_id, ": ", job.parameters(), " parameters from ",
                   job.weight_files().empty() ? "seeded random weights" : job.spec().model().from(),
                   ", ", job.train_tokens(), " tokens of data"));
  for (const std::string& notice : job.notices()) Say("notice: " + notice);

  Daemon daemon(setup, std::move(record));
  const absl::Cleanup remove_endpoints = [&] { unlink(options.folder.endpoints().c_str()); };
  RETURN_IF_ERROR(daemon.Listen(options));
  return daemon.Serve(signal);
}

}  // namespace lockstep
