// Who is connected, and who holds which rank.
#pragma once

#include <map>
#include <optional>

#include <string>
#include <vector>

#include "absl/time/time.h"
#include "coordinator/core/effects.h"

namespace lockstep {

// One worker process. A rank's holder stays a member when its stream closes, since it may be back.
struct Member {
  v1::Join identity;
  std::optional<StreamId> stream;
  std::optional<int> rank;  // None for a standby, and between generations.
  bool dropped = false;     // Its stream closed. One that a coordinator before us knew has not.
  bool leaving = false;
  absl::Time last_heard;
  v1::Heartbeat progress;  // In the current generation.
  double compute_seconds = 0;

  // "worker rank 1 (pid 4242 on node-7)"
  std::string Name() const;
  // "computing at step 7"
  std::string Whereabouts() const;
};

class Roster {
 public:
  Roster(int world_size, const v1::Membership& stored, absl::Time now);

  // Null if there is none. A member stays valid until it is removed.
  Member* OnStream(StreamId stream);
  Member* OfIncarnation(uint64_t incarnation);
  bool IsFenced(uint64_t incarnation) const;

  // Adds a member, or moves it to a new stream.
  Member& Attach(StreamId stream, const v1::Join& identity, absl::Time now);
  void Detach(Member& holder, absl::Time now);
  // Neither is for a holder. A fenced worker is removed if it is a member, and never joins again.
  void Remove(const Member& member);
  void Fence(uint64_t incarnation);

  // Whether enough workers are connected and staying to hold every rank.
  bool CanFillRanks() const { return available() >= world_size_; }
  int available() const;

  // Requires CanFillRanks(). Survivors come before standbys, and keep their local ranks. The
  // workers of one host get neighbouring ranks.
  void StartGeneration(const std::optional<v1::Checkpoint>& load);
  // Holders that have no stream are forgotten.
  void EndGeneration();

  bool active() const { return !holders_.empty(); }
  uint64_t generation() const { return stored_.generation(); }
  const v1::Checkpoint& loaded() const { return stored_.loaded(); }
  int world_size() const { return world_size_; }
  int connected() const { return static_cast<int>(streams_.size()); }
  int absent() const { return absent_; }
  int RanksOnHostOf(const Member& holder) const { return on_host_.at(holder.identity.host()); }

  const std::vector<Member*>& holders() const { return holders_; }  // By rank.
  std::vector<Member*> Everyone();
  std::vector<StreamId> StreamsOfHolders() const;

  // What to store, if that has changed since the last call.
  std::optional<v1::Membership> TakeChange();

 private:
  void Seat(Member& member);

  const int world_size_;
  v1::Membership stored_;
  bool changed_ = false;
  std::map<uint64_t, Member> members_;  // By incarnation.
  std::map<StreamId, Member*> streams_;
  std::vector<Member*> holders_;
  std::map<std::string, int> on_host_;
  int absent_ = 0;  // Holders with no stream.
};

}  // namespace lockstep
