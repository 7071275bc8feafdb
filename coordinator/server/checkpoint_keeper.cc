#include "coordinator/server/checkpoint_keeper.h"

#include "base/log.h"
#include "base/retry.h"
#include "base/status_macros.h"
#include "checkpoint/manifest.h"
#include "checkpoint/mark.h"
#include "job/job_file.h"

namespace lockstep {
namespace {

// Storage that works answers within this time. A run that it refuses then changes nothing.
constexpr std::chrono::milliseconds kWaitForOpening{300};

template <typename Result>
bool IsReady(const std::future<Result>& result) {
  return result.wait_for(std::chrono::seconds(0)) == std::future_status::ready;
}

// A mount that is missing may yet come, so only an error of the job's ends the tries.
absl::Status KeepOpening(const StorageChecks& checks, const std::stop_token& stop) {
  const auto open = [&]() -> absl::Status {
    // The run has used this storage, so a refusal, such as of credentials that have expired, may
    // pass.
    if (const absl::Status listed = checks.storage.List(checks.root).status(); !listed.ok())
      return HostError(listed.message());
    RETURN_IF_ERROR(checks.RequireTheRun());
    RETURN_IF_ERROR(checks.RefuseStaleRecord());
    return checks.Claim();
  };
  std::string logged;
  return Retry(absl::InfiniteDuration(), open, [&](const absl::Status& error) {
    if (ClassOf(error) == ErrorClass::kJob || stop.stop_requested()) return false;
    if (std::exchange(logged, error.message()) != error.message())
      Log(absl::StrCat("waiting for the checkpoints' storage: ", error.message()));
    return true;
  });
}

// The mount may fall away after the ranks have seen the mark, or while the manifest is written.
absl::Status Commit(const StorageChecks& checks, const ManifestWrite& write) {
  RETURN_IF_ERROR(RequireMark(checks.storage, checks.mark));
  RETURN_IF_ERROR(WriteManifest(checks.storage, checks.root / write.name, write.manifest));
  return RequireMark(checks.storage, checks.mark);
}

}  // namespace

CheckpointKeeper::CheckpointKeeper(const StorageChecks& checks, const Run::Setup& setup)
    : checks_(checks),
      patience_(RetryPatience(setup.job.spec().faults())),
      pruner_(std::in_place, checks.storage, checks.root, setup.run_id) {
  if (setup.storage_open) return;
  opening_ = std::async(std::launch::async, KeepOpening, checks_, closing_.get_token());
  opening_.wait_for(kWaitForOpening);
}

CheckpointKeeper::~CheckpointKeeper() {
  closing_.request_stop();
  opening_ = {};
  look_ = {};
  inspections_.clear();
  pruner_.reset();
  if (remove_mark_ && !checks_.mark.empty())
    RemoveMark(checks_.storage, checks_.mark).IgnoreError();
}

// A later prune finds what this one would have.
void CheckpointKeeper::StartPrune(const Prune& prune) {
  if (!opening_.valid()) pruner_->Start(prune);
}

void CheckpointKeeper::StartManifestWrite(const ManifestWrite& write) {
  // A shard that another host has just written may take a moment to show here, so any error may
  // pass.
  const auto commit = [this, write] {
    return Retry(
        patience_, [&] { return Commit(checks_, write); },
        [&](const absl::Status&) { return !closing_.stop_requested(); });
  };
  manifests_.emplace_back(write.name, std::async(std::launch::async, commit));
}

void CheckpointKeeper::StartInspection(const Inspection& inspection) {
  inspections_.emplace_back(
      inspection, std::async(std::launch::async, &CheckpointKeeper::Inspect, this, inspection));
}

absl::Status CheckpointKeeper::Inspect(const Inspection& inspection) const {
  const auto is_damage = [](const absl::Status& error) {
    return ClassOf(error) == ErrorClass::kCorruption;
  };
  if (const auto* search = std::get_if<ProbeSearch>(&inspection)) {
    // A probe that another host has just written may take a moment to show here.
    return Retry(
        patience_, [&] { return checks_.CollectProbe(search->checkup.probe()); },
        [&](const absl::Status& error) { return is_damage(error) && !closing_.stop_requested(); });
  }
  const auto& damage = std::get<DamageCheck>(inspection);
  const auto check = [&]() -> absl::Status {
    absl::Status found =
        CheckComplaint(checks_.storage, checks_.root / damage.checkpoint.name(), damage.complaint);
    if (is_damage(found)) RETURN_IF_ERROR(RequireMark(checks_.storage, checks_.mark));
    return found;
  };
  return Retry(patience_, check, [&](const absl::Status& error) {
    return !is_damage(error) && !closing_.stop_requested();
  });
}

void CheckpointKeeper::StartLookingForMark() {
  if (checks_.mark.empty() || opening_.valid() || look_.valid()) return;
  look_ = std::async(std::launch::async, &StorageChecks::TryWriting, &checks_);
}

void CheckpointKeeper::ReportLook(Run& run) {
  const absl::StatusOr<bool> mounted = look_.get();
  run.OnStorageSeen(mounted.value_or(false));
  if (!mounted.ok()) return;
  const bool newly_lost = std::exchange(mounted_, *mounted) && !*mounted;
  if (newly_lost && run.phase() != RunPhase::kEnded) Log(checks_.DescribeEmptyRoot());
}

absl::Status CheckpointKeeper::Report(Run& run) {
  if (look_.valid() && IsReady(look_)) ReportLook(run);
  if (opening_.valid() && IsReady(opening_)) {
    RETURN_IF_ERROR(opening_.get());
    run.OnStorageOpened();
  }
  std::erase_if(manifests_, [&](auto& entry) {
    if (!IsReady(entry.second)) return false;
    run.OnManifestWritten(entry.first, entry.second.get());
    return true;
  });
  std::erase_if(inspections_, [&](auto& entry) {
    if (!IsReady(entry.second)) return false;
    run.OnInspected(entry.first, entry.second.get());
    return true;
  });
  return absl::OkStatus();
}

}  // namespace lockstep
