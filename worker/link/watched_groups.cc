#include "worker/link/watched_groups.h"

#include <utility>

namespace lockstep {

void WatchedGroups::Add(uint64_t generation, std::shared_ptr<Group> group) {
  const MutexLock lock(mutex_);
  if (generation <= ended_) group->Abort();
  entries_.push_back({generation, std::move(group)});
}

void WatchedGroups::AbortThrough(uint64_t generation) {
  const MutexLock lock(mutex_);
  if (generation <= ended_) return;
  ended_ = generation;
  for (const Entry& entry : entries_) {
    if (entry.generation <= ended_) entry.group->Abort();
  }
}

void WatchedGroups::Release() {
  const MutexLock lock(mutex_);
  for (const Entry& entry : entries_) entry.group->Abort();
  entries_.clear();
}

std::optional<WatchedGroups::Progress> WatchedGroups::TryProgress() {
  if (!mutex_.try_lock()) return std::nullopt;
  Progress sum;
  for (const Entry& entry : entries_) {
    sum.collectives += entry.group->progress();
    sum.inside |= entry.group->tracker()->inside();
  }
  const bool any = !entries_.empty();
  mutex_.unlock();
  return any ? std::optional(sum) : std::nullopt;
}

}  // namespace lockstep
