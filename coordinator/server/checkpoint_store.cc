#include "coordinator/server/checkpoint_store.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "base/log.h"
#include "checkpoint/names.h"

namespace lockstep {
namespace {

namespace fs = std::filesystem;

std::vector<std::string> NamesIn(const fs::path& root) {
  std::vector<std::string> names;
  std::error_code error;
  for (fs::directory_iterator entry(root, error); !error && entry != fs::directory_iterator();
       entry.increment(error))
    names.push_back(entry->path().filename());
  return names;
}

// The manifest goes first, so that what a crash leaves is not taken for a checkpoint.
void Delete(const fs::path& folder) {
  std::error_code error;
  fs::remove(folder / kManifestName, error);
  fs::remove_all(folder, error);
  if (error) Log(absl::StrCat("cannot remove ", folder.string(), ": ", error.message()));
}

}  // namespace

std::vector<std::string> ListCheckpoints(const fs::path& root) {
  std::vector<std::string> names = NamesIn(root);
  std::erase_if(names, [&](const std::string& name) {
    std::error_code ignored;
    return !ParseCheckpointFolderName(name) || !fs::exists(root / name / kManifestName, ignored);
  });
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
  for (const std::string& name : NamesIn(root_)) {
    const std::optional<CheckpointLabel> label = ParseCheckpointFolderName(name);
    if (label && label->run_id == run_id_ && !prune.keep.contains(name)) doomed.push_back(name);
  }
  for (const std::string& name : doomed) {
    if (!deleting_.contains(name))
      deleting_[name] = std::async(std::launch::async, Delete, root_ / name);
  }
}

}  // namespace lockstep
