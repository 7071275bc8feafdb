#include "coordinator/core/roster.h"

#include <algorithm>
#include <ranges>
#include <set>
#include <utility>

#include "absl/strings/str_cat.h"
#include "coordinator/core/names.h"

namespace lockstep {
namespace {

// One that is forgotten can come back only as a standby, since its generation is over.
constexpr int kMostFenced = 1024;

}  // namespace

std::string Member::Name() const {
  return absl::StrCat(rank ? absl::StrCat("worker rank ", *rank) : "a worker", " (pid ",
                      identity.pid(), " on ", identity.host(), ")");
}

std::string Member::Whereabouts() const {
  return absl::StrCat(NameOf(progress.phase()), " at step ", progress.step());
}

Roster::Roster(int world_size, const v1::Membership& stored, absl::Time now)
    : world_size_(world_size), stored_(stored), absent_(stored.ranks_size()) {
  for (const v1::Join& identity : stored.ranks())
    Seat(members_[identity.incarnation()] = {.identity = identity, .last_heard = now});
}

Member* Roster::OnStream(StreamId stream) {
  const auto found = streams_.find(stream);
  return found == streams_.end() ? nullptr : found->second;
}

Member* Roster::OfIncarnation(uint64_t incarnation) {
  const auto found = members_.find(incarnation);
  return found == members_.end() ? nullptr : &found->second;
}

bool Roster::IsFenced(uint64_t incarnation) const {
  return std::ranges::find(stored_.fenced(), incarnation) != stored_.fenced().end();
}

Member& Roster::Attach(StreamId stream, const v1::Join& identity, absl::Time now) {
  Member& member = members_.try_emplace(identity.incarnation(), Member{identity}).first->second;
  if (member.stream) {
    streams_.erase(*member.stream);
  } else if (member.rank) {
    --absent_;
  }
  member.identity.set_attempt(identity.attempt());
  member.stream = stream;
  member.dropped = false;
  member.last_heard = now;
  streams_[stream] = &member;
  return member;
}

void Roster::Detach(Member& holder, absl::Time now) {
  streams_.erase(*std::exchange(holder.stream, std::nullopt));
  holder.dropped = true;
  holder.last_heard = now;
  ++absent_;
}

void Roster::Remove(const Member& member) {
  streams_.erase(*member.stream);
  members_.erase(uint64_t{member.identity.incarnation()});
}

void Roster::Fence(uint64_t incarnation) {
  if (const Member* member = OfIncarnation(incarnation)) Remove(*member);
  if (stored_.fenced_size() >= kMostFenced)
    stored_.mutable_fenced()->erase(stored_.fenced().begin());
  stored_.add_fenced(incarnation);
  changed_ = true;
}

int Roster::available() const {
  return static_cast<int>(
      std::ranges::count(std::views::values(streams_), false, &Member::leaving));
}

void Roster::StartGeneration(const std::optional<v1::Checkpoint>& load) {
  std::vector<Member*> chosen;
  for (const auto& [stream, member] : streams_) {
    if (!member->leaving) chosen.push_back(member);
  }
  std::ranges::stable_partition(chosen, [](Member* one) { return one->identity.has_local_rank(); });
  chosen.resize(world_size_);

  std::map<std::string, std::set<int>> taken;
  std::vector<Member*> newcomers;
  for (Member* member : chosen) {
    const v1::Join& identity = member->identity;
    if (!identity.has_local_rank() || !taken[identity.host()].insert(identity.local_rank()).second)
      newcomers.push_back(member);
  }
  std::ranges::stable_sort(newcomers, {}, [](Member* one) { return one->identity.pid(); });
  std::map<std::string, int> lowest_free;
  for (Member* member : newcomers) {
    int& next = lowest_free[member->identity.host()];
    while (!taken[member->identity.host()].insert(next).second) ++next;
    member->identity.set_local_rank(next);
  }
  std::ranges::sort(chosen, {}, [](Member* one) {
    return std::pair<std::string_view, int>(one->identity.host(), one->identity.local_rank());
  });

  stored_.set_generation(stored_.generation() + 1);
  stored_.clear_loaded();
  if (load) *stored_.mutable_loaded() = *load;
  for (Member* member : chosen) {
    Seat(*member);
    *stored_.add_ranks() = member->identity;
  }
  changed_ = true;
}

void Roster::Seat(Member& member) {
  member.rank = static_cast<int>(holders_.size());
  member.progress.Clear();
  holders_.push_back(&member);
  ++on_host_[member.identity.host()];
}

void Roster::EndGeneration() {
  changed_ |= active();
  for (Member* holder : std::exchange(holders_, {})) {
    holder->rank.reset();
    if (!holder->stream) members_.erase(uint64_t{holder->identity.incarnation()});
  }
  stored_.clear_ranks();
  on_host_.clear();
  absent_ = 0;
}

std::vector<Member*> Roster::Everyone() {
  std::vector<Member*> all;
  all.reserve(members_.size());
  for (auto& [incarnation, member] : members_) all.push_back(&member);
  return all;
}

std::vector<StreamId> Roster::StreamsOfHolders() const {
  std::vector<StreamId> streams;
  for (const Member* holder : holders_) {
    if (holder->stream) streams.push_back(*holder->stream);
  }
  return streams;
}

std::optional<v1::Membership> Roster::TakeChange() {
  return std::exchange(changed_, false) ? std::optional(stored_) : std::nullopt;
}

}  // namespace lockstep
