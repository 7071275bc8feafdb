#include "checkpoint/listing.h"

#include <algorithm>

#include "base/error.h"
#include "base/log.h"
#include "base/status_macros.h"
#include "checkpoint/names.h"

namespace lockstep {

namespace fs = std::filesystem;

absl::StatusOr<std::vector<std::string>> ListCheckpoints(Storage& storage, const fs::path& root) {
  ASSIGN_OR_RETURN(const std::vector<std::string> entries, storage.List(root));
  std::vector<std::string> names;
  for (const std::string& name : entries) {
    if (!ParseCheckpointFolderName(name)) continue;
    const absl::StatusOr<bool> committed = storage.Exists(root / name / kManifestName);
    // A folder that this process may not enter is most likely another user's.
    if (ClassOf(committed.status()) == ErrorClass::kJob) {
      Log(absl::StrCat("passing over a checkpoint: ", committed.status().message()));
      continue;
    }
    RETURN_IF_ERROR(committed.status());
    if (*committed) names.push_back(name);
  }
  std::ranges::sort(names, std::greater(), [](const std::string& name) {
    const CheckpointLabel label = *ParseCheckpointFolderName(name);
    return std::pair(label.step, label.generation);
  });
  return names;
}

}  // namespace lockstep
