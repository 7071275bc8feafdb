// Who is connected, and who holds which rank.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "absl/time/time.h"
#include "coordinator/effects.h"

namespace lockstep {

struct Member {
  StreamId stream = 0;
  v1::Join identity;
  std::optional<int> rank;  // None while it waits for one.
  int local_rank = 0;
  int local_workers = 0;
  absl::Time last_heard;
  v1::Heartbeat progress;

  // "worker rank 1 (pid 4242 on node-7)"
  std::string Name() const;
};

class Roster {
 public:
  explicit Roster(int world_size) : world_size_(world_size) {}

  void Add(StreamId stream, const v1::Join& identity, absl::Time now);
  void Remove(StreamId stream) { members_.erase(stream); }
  Member* Find(StreamId stream);

  // Once there are enough workers, ranks the first to have come, and returns true that one time.
  // Those of one host get neighbouring ranks.
  bool AssignRanks();

  int world_size() const { return world_size_; }
  int connected() const { return static_cast<int>(members_.size()); }
  const Member& OfRank(int rank) const { return members_.at(ranks_[rank]); }
  const std::vector<StreamId>& ranks() const { return ranks_; }  // Empty before AssignRanks.
  std::vector<StreamId> Everyone() const;

 private:
  int world_size_;
  std::map<StreamId, Member> members_;
  std::vector<StreamId> ranks_;
};

}  // namespace lockstep
