#include "coordinator/server/storage_checks.h"

#include <algorithm>
#include <climits>

#include "absl/strings/match.h"
#include "base/retry.h"
#include "base/status_macros.h"
#include "checkpoint/listing.h"
#include "checkpoint/mark.h"
#include "checkpoint/names.h"
#include "coordinator/record/record.h"
#include "storage/address.h"

namespace lockstep {
namespace {

namespace fs = std::filesystem;

fs::path ClaimOf(const StorageChecks& checks) { return checks.root / (".owner-" + checks.run_id); }

// Returns an empty path if there is no claim.
absl::StatusOr<fs::path> ReadClaim(Storage& storage, const fs::path& claim) {
  const absl::StatusOr<std::unique_ptr<ObjectReader>> object = storage.Open(claim);
  if (ClassOf(object.status()) == ErrorClass::kJob) return fs::path();
  RETURN_IF_ERROR(object.status());
  return ReadAll(**object, PATH_MAX);
}

bool KeepsCheckpointsIn(const RunFolder& folder, const std::string& run_id, const fs::path& root) {
  const absl::StatusOr<Record::Header> header = Record::ReadHeaderIn(folder);
  if (!header.ok() || header->run_id != run_id) return false;
  std::error_code ignored;
  const fs::path theirs = folder.checkpoints(header->job.spec());
  return theirs == root || fs::equivalent(theirs, root, ignored);
}

// A copy of a run folder has the same run id and a lock of its own, so it would prune the
// original's checkpoints in a shared `checkpoint.dir`. An object there names the run folder that
// owns them.
absl::Status ClaimAgainstCopies(const StorageChecks& checks) {
  const fs::path claim = ClaimOf(checks);
  ASSIGN_OR_RETURN(const fs::path owner, ReadClaim(checks.storage, claim));
  std::error_code ignored;
  if (!owner.empty() && !fs::equivalent(owner, checks.folder.path, ignored) &&
      KeepsCheckpointsIn({owner}, checks.run_id, checks.root)) {
    return BadInput(checks.folder.path.string(), ": is a copy of ", owner.string(),
                    ", whose checkpoints are in ", checks.root.string(),
                    ". Copy those too, and change checkpoint.dir.");
  }
  const fs::path ours = fs::canonical(checks.folder.path, ignored);
  return owner == ours ? absl::OkStatus() : WriteObject(checks.storage, claim, ours.native());
}

}  // namespace

absl::Status StorageChecks::RequireCheckpoints(const v1::CheckpointList& listed) const {
  if (listed.checkpoints().empty()) return absl::OkStatus();
  ASSIGN_OR_RETURN(const std::vector<std::string> names, storage.List(root));
  const std::string& newest = listed.checkpoints().rbegin()->name();
  if (std::ranges::any_of(names, [&](const std::string& name) {
        return name == newest || absl::StrContains(name, run_id);
      }))
    return absl::OkStatus();
  return LastingFault(absl::StrCat(root.string(), ": has none of the run's checkpoints, such as ",
                                   newest, ". Mount their storage, or move them there."));
}

absl::StatusOr<bool> StorageChecks::ShowsTheRun() const {
  if (!named_by_job || IsS3Address(root.native())) return true;
  for (const fs::path& object : {mark, ClaimOf(*this)}) {
    ASSIGN_OR_RETURN(const bool exists, storage.Exists(object));
    if (exists) return true;
  }
  ASSIGN_OR_RETURN(const std::vector<std::string> names, ListCheckpoints(storage, root));
  return std::ranges::any_of(names, [&](const std::string& name) {
    return ParseCheckpointFolderName(name)->run_id == run_id;
  });
}

absl::Status StorageChecks::RequireTheRun() const {
  ASSIGN_OR_RETURN(const bool mounted, ShowsTheRun());
  return mounted ? absl::OkStatus() : LastingFault(DescribeEmptyRoot());
}

std::string StorageChecks::DescribeEmptyRoot() const {
  return absl::StrCat(root.string(),
                      ": holds nothing of the run, so no checkpoint is committed there. Mount its "
                      "storage. If you have emptied it, create an empty file ",
                      mark.string(), " to go on in it.");
}

absl::StatusOr<bool> StorageChecks::TryWriting() const {
  ASSIGN_OR_RETURN(const bool mounted, ShowsTheRun());
  if (!mounted) return false;
  RETURN_IF_ERROR(PlaceMark(storage, mark));
  ASSIGN_OR_RETURN(const uint32_t probe, LeaveProbe(storage, mark));
  storage.Remove(ProbeBeside(mark, probe)).IgnoreError();
  return true;
}

absl::Status StorageChecks::CollectProbe(uint32_t number) const {
  ASSIGN_OR_RETURN(const bool found, storage.Exists(ProbeBeside(mark, number)));
  if (found) return storage.Remove(ProbeBeside(mark, number));
  RETURN_IF_ERROR(RequireMark(storage, mark));
  return CorruptionError(root.string(),
                         ": what that host writes there does not reach the coordinator. Put "
                         "checkpoint.dir on storage that every host shares.");
}

absl::Status StorageChecks::RefuseStaleRecord() const {
  ASSIGN_OR_RETURN(const std::vector<std::string> names, ListCheckpoints(storage, root));
  for (const std::string& name : names) {
    const CheckpointLabel label = *ParseCheckpointFolderName(name);
    if (label.run_id != run_id) continue;
    // This is the run's newest. The record is read after the listing, since the run may be going
    // on.
    ASSIGN_OR_RETURN(const Record record, Record::OpenToRead(folder));
    ASSIGN_OR_RETURN(const v1::RunState state, record.ReadState());
    if (label.step <= state.totals().steps()) break;
    return BadInput(folder.record().string(), ": is older than the checkpoint ",
                    (root / name).string(),
                    ", as after damage to its log. Restore the newer record, or move this one away "
                    "and give --adopt-checkpoint.");
  }
  return absl::OkStatus();
}

absl::Status StorageChecks::Claim() const {
  if (named_by_job) RETURN_IF_ERROR(ClaimAgainstCopies(*this));
  return PlaceMark(storage, mark);
}

}  // namespace lockstep
