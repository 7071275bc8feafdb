// The key-value table through which the ranks of one generation find each other's addresses.
#pragma once

#include <map>
#include <string>
#include <utility>
#include <vector>

#include "coordinator/core/effects.h"

namespace lockstep {

// The table is not stored. Workers repeat their entries and their open lookup to a new coordinator.
class Rendezvous {
 public:
  // Adds or replaces an entry, and returns the streams that were waiting for its key.
  std::vector<StreamId> Publish(const v1::RendezvousEntry& entry) {
    entries_[entry.key()] = entry;
    auto waiting = waiting_.extract(entry.key());
    return waiting ? std::move(waiting.mapped()) : std::vector<StreamId>();
  }

  // Returns the entry. If there is none yet, returns null, and `stream` waits for the key.
  const v1::RendezvousEntry* LookUp(const std::string& key, StreamId stream) {
    if (const auto found = entries_.find(key); found != entries_.end()) return &found->second;
    waiting_[key].push_back(stream);
    return nullptr;
  }

 private:
  std::map<std::string, v1::RendezvousEntry> entries_;
  std::map<std::string, std::vector<StreamId>> waiting_;
};

}  // namespace lockstep
