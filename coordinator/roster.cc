#include "coordinator/roster.h"

#include <algorithm>
#include <ranges>

#include "absl/strings/str_cat.h"

namespace lockstep {

std::string Member::Name() const {
  return absl::StrCat(rank ? absl::StrCat("worker rank ", *rank) : "a worker", " (pid ",
                      identity.pid(), " on ", identity.host(), ")");
}

void Roster::Add(StreamId stream, const v1::Join& identity, absl::Time now) {
  members_[stream] = {.stream = stream, .identity = identity, .last_heard = now};
}

Member* Roster::Find(StreamId stream) {
  const auto found = members_.find(stream);
  return found == members_.end() ? nullptr : &found->second;
}

bool Roster::AssignRanks() {
  if (!ranks_.empty() || connected() < world_size_) return false;
  ranks_ = Everyone();
  ranks_.resize(world_size_);
  std::ranges::stable_sort(ranks_, {}, [&](StreamId stream) {
    const v1::Join& identity = members_.at(stream).identity;
    return std::pair(identity.host(), identity.pid());
  });
  std::map<std::string, int> on_host;
  for (int rank = 0; rank < world_size_; ++rank) {
    Member& member = members_.at(ranks_[rank]);
    member.rank = rank;
    member.local_rank = on_host[member.identity.host()]++;
  }
  for (auto& [stream, member] : members_) member.local_workers = on_host[member.identity.host()];
  return true;
}

std::vector<StreamId> Roster::Everyone() const {
  const auto streams = std::views::keys(members_);
  return {streams.begin(), streams.end()};
}

}  // namespace lockstep
