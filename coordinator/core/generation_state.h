// What the ranks of the current generation have answered since the last decision.
#pragma once

#include <map>
#include <set>
#include <utility>
#include <vector>

#include "coordinator/core/phase.h"
#include "proto/control.pb.h"

namespace lockstep {

// Nothing here is stored. A worker repeats its Ready or its vote to a new coordinator.
class GenerationState {
 public:
  explicit GenerationState(int world_size) : world_size_(world_size) {}

  void AddReady(int rank, const v1::Ready& ready) {
    ready_.insert(rank);
    if (rank == 0) ready_of_rank_zero_ = ready;
  }
  bool all_ready() const { return std::ssize(ready_) == world_size_; }
  // The ranks agree on their device and GPU choices, so rank 0 speaks for all.
  const v1::Ready& ready_of_rank_zero() const { return ready_of_rank_zero_; }

  // Returns false, and changes nothing, if the rank has already voted in this round.
  bool AddVote(int rank, const v1::Vote& vote) { return votes_.emplace(rank, vote).second; }
  bool all_voted() const { return std::ssize(votes_) == world_size_; }

  // Returns the votes in rank order, and forgets all answers, since a decision follows.
  std::vector<v1::Vote> TakeVotes() {
    std::vector<v1::Vote> votes;
    votes.reserve(votes_.size());
    for (auto& [rank, vote] : std::exchange(votes_, {})) votes.push_back(std::move(vote));
    ready_.clear();
    return votes;
  }

  // The answer that the coordinator waits for is a vote while a round is open, and otherwise Ready.
  bool HasAnswered(int rank, RunPhase phase) const {
    return phase == RunPhase::kStepping ? votes_.contains(rank) : ready_.contains(rank);
  }
  bool AnyHasAnswered(RunPhase phase) const {
    return phase == RunPhase::kStepping ? !votes_.empty() : !ready_.empty();
  }

 private:
  int world_size_;
  std::set<int> ready_;
  v1::Ready ready_of_rank_zero_;
  std::map<int, v1::Vote> votes_;
};

}  // namespace lockstep
