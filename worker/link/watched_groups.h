// The collective groups of a worker, as the threads that watch over its training see them.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "base/mutex.h"
#include "worker/collectives/group.h"

namespace lockstep {

// Aborts each group when its generation ends, which frees a training thread that is waiting for a
// dead peer. Each group is kept with its generation, so an abort that comes late cannot hit the
// groups of the next one.
//
// It is thread-safe. An abort may take seconds, and every call but TryProgress() waits for it.
class WatchedGroups {
 public:
  struct Progress {
    int64_t collectives = 0;  // How many collectives the rank has entered, in all groups.
    bool inside = false;      // It has entered one, and has not left it.
  };

  // Shares ownership of `group` until Release(). Aborts it at once if `generation` is over.
  void Add(uint64_t generation, std::shared_ptr<Group> group);

  // Declares `generation` and all before it to be over.
  void AbortThrough(uint64_t generation);

  // Aborts all groups and lets go of them. Once it returns, no other thread is using one, so the
  // caller may destroy the device that they work on.
  void Release();

  // Never blocks. Returns nothing if there are no groups, or if another call is under way.
  std::optional<Progress> TryProgress();

 private:
  struct Entry {
    uint64_t generation;
    std::shared_ptr<Group> group;
  };

  Mutex mutex_;
  uint64_t ended_ ABSL_GUARDED_BY(mutex_) = 0;
  std::vector<Entry> entries_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace lockstep
