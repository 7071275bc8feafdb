#include "checkpoint/mark.h"

#include "base/retry.h"
#include "base/status_macros.h"

namespace lockstep {

absl::Status PlaceMark(Storage& storage, const std::filesystem::path& mark) {
  if (mark.empty()) return absl::OkStatus();
  ASSIGN_OR_RETURN(const bool exists, storage.Exists(mark));
  if (exists) return absl::OkStatus();
  return WriteObject(storage, mark, "Lockstep's workers look for this, to know the storage.\n");
}

absl::Status RequireMark(Storage& storage, const std::filesystem::path& mark) {
  if (mark.empty()) return absl::OkStatus();
  ASSIGN_OR_RETURN(const bool exists, storage.Exists(mark));
  if (exists) return absl::OkStatus();
  return LastingFault(absl::StrCat(
      mark.parent_path().string(),
      ": is not the storage that the coordinator marked, since it lacks ", mark.filename().string(),
      ". Mount it on this host, or put checkpoint.dir on storage that every host "
      "shares."));
}

}  // namespace lockstep
