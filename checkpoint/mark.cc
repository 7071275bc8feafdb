#include "checkpoint/mark.h"

#include <random>

#include "absl/strings/str_format.h"
#include "base/retry.h"
#include "base/status_macros.h"
#include "storage/address.h"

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
  const std::string_view remedy =
      IsS3Address(mark.native())
          ? "Check the server, and AWS_ENDPOINT_URL on this host."
          : "Mount it on this host, or put checkpoint.dir on storage that every host shares.";
  return LastingFault(
      absl::StrCat(mark.parent_path().string(),
                   ": is not the storage that the coordinator marked, since it lacks ",
                   mark.filename().string(), ". ", remedy));
}

std::filesystem::path ProbeBeside(const std::filesystem::path& mark, uint32_t number) {
  return absl::StrFormat("%s-%08x", mark.string(), number);
}

absl::StatusOr<uint32_t> LeaveProbe(Storage& storage, const std::filesystem::path& mark) {
  const uint32_t number = std::random_device()() | 1;
  RETURN_IF_ERROR(WriteObject(storage, ProbeBeside(mark, number), ""));
  return number;
}

absl::Status RemoveMark(Storage& storage, const std::filesystem::path& mark) {
  ASSIGN_OR_RETURN(const std::vector<std::string> names, storage.List(mark.parent_path()));
  for (const std::string& name : names) {
    if (name.starts_with(mark.filename().native()))
      RETURN_IF_ERROR(storage.Remove(mark.parent_path() / name));
  }
  return absl::OkStatus();
}

}  // namespace lockstep
