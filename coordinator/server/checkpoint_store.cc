#include "coordinator/server/checkpoint_store.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "base/error.h"
#include "base/log.h"
#include "base/status_macros.h"
#include "checkpoint/manifest.h"
#include "checkpoint/names.h"

namespace lockstep {
namespace {

namespace fs = std::filesystem;

void LogIfFailed(const absl::Status& pruning) {
  if (!pruning.ok()) Log(absl::StrCat("cannot remove an old checkpoint: ", pruning.message()));
}

}  // namespace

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

void Pruner::Start(const Prune& prune) {
  std::erase_if(deleting_, [](const auto& entry) {
    return entry.second.wait_for(std::chrono::seconds(0)) == std::future_status::ready;
  });
  std::vector<std::string> doomed = prune.drop;
  const absl::StatusOr<std::vector<std::string>> names = storage_.List(root_);
  LogIfFailed(names.status());
  for (const std::string& name : names.value_or(std::vector<std::string>())) {
    const std::optional<CheckpointLabel> label = ParseCheckpointFolderName(name);
    if (label && label->run_id == run_id_ && !prune.keep.contains(name)) doomed.push_back(name);
  }
  for (const std::string& name : doomed) {
    if (deleting_.contains(name)) continue;
    deleting_[name] = std::async(std::launch::async, [this, name] {
      LogIfFailed(DeleteCheckpoint(storage_, root_ / name));
    });
  }
}

}  // namespace lockstep
