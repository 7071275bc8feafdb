#include "coordinator/server/pruner.h"

#include <algorithm>
#include <ranges>

#include "absl/strings/str_cat.h"
#include "base/error.h"
#include "base/log.h"
#include "base/status_macros.h"
#include "checkpoint/hold.h"
#include "checkpoint/manifest.h"
#include "checkpoint/names.h"

namespace lockstep {

namespace fs = std::filesystem;

Pruner::Pruner(Storage& storage, fs::path root, std::string run_id)
    : storage_(storage),
      root_(std::move(root)),
      run_id_(std::move(run_id)),
      thread_(&Pruner::Work, this) {}

Pruner::~Pruner() {
  {
    const MutexLock lock(mutex_);
    closing_ = true;
  }
  changed_.NotifyOne();
  thread_.join();
}

void Pruner::Start(const Prune& prune) {
  const MutexLock lock(mutex_);
  const std::vector<std::string> earlier = next_ ? next_->drop : std::vector<std::string>();
  next_ = prune;
  next_->drop.insert(next_->drop.end(), earlier.begin(), earlier.end());
  changed_.NotifyOne();
}

void Pruner::Silence() {
  const MutexLock lock(mutex_);
  silent_ = true;
}

void Pruner::Work() {
  std::vector<std::string> left;
  while (true) {
    Prune prune;
    {
      const MutexLock lock(mutex_);
      while (!next_ && !closing_) changed_.Wait(mutex_);
      if (!next_) return;
      prune = *std::exchange(next_, std::nullopt);
    }
    prune.drop.insert(prune.drop.end(), left.begin(), left.end());
    const absl::Status deleted = Delete(prune);
    left = std::move(prune.drop);
    const MutexLock lock(mutex_);
    if (!deleted.ok() && !silent_)
      Log(absl::StrCat("cannot remove an old checkpoint: ", deleted.message()));
  }
}

absl::Status Pruner::Delete(Prune& prune) {
  ASSIGN_OR_RETURN(const std::vector<std::string> names, storage_.List(root_));
  if (names.empty()) return absl::OkStatus();  // Its mount may have fallen away for a while.
  ASSIGN_OR_RETURN(const std::set<std::string> held, HeldAmong(storage_, root_, names));
  std::set<std::string> doomed(prune.drop.begin(), prune.drop.end());
  for (const std::string& name : names) {
    if (prune.Dooms(name, run_id_)) doomed.insert(name);
  }
  absl::Status first_failure;
  // The newest go first, so that one that can never be removed holds up no later one.
  for (const std::string& name : std::views::reverse(doomed)) {
    if (held.contains(name)) continue;
    const absl::Status deleted = DeleteCheckpoint(storage_, root_ / name);
    if (deleted.ok()) std::erase(prune.drop, name);
    // The next deletion would most likely wait for the same storage that hangs or is down.
    if (ClassOf(deleted) == ErrorClass::kPassing) return deleted;
    first_failure.Update(deleted);
  }
  return first_failure;
}

}  // namespace lockstep
