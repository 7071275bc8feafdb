#include "coordinator/core/survivors.h"

#include <algorithm>
#include <utility>

namespace lockstep {

Survivors::Survivors(const Membership& members, const StepLog& steps, const RunClock& clock,
                     absl::Duration heartbeat_timeout, const v1::RunState& stored)
    : members_(members),
      steps_(steps),
      clock_(clock),
      heartbeat_timeout_(heartbeat_timeout),
      lineage_(stored.live().lineage()),
      why_not_(stored.live().why_not()) {
  for (const uint64_t incarnation : stored.live().survivors())
    awaited_[incarnation] = {.deadline = clock.now() + heartbeat_timeout};
}

void Survivors::SaveTo(v1::RunState& state) const {
  v1::LiveState& live = *state.mutable_live();
  live.set_lineage(lineage_);
  live.set_why_not(why_not_);
  for (const auto& [incarnation, wait] : awaited_) live.add_survivors(incarnation);
}

void Survivors::Trust(const v1::StateId& state) {
  Distrust("");
  lineage_ = state.lineage();
}

void Survivors::Distrust(std::string why) {
  lineage_ = 0;
  why_not_ = std::move(why);
  awaited_.clear();
}

v1::StateId Survivors::state() const {
  v1::StateId state;
  state.set_lineage(lineage_);
  state.set_updates(steps_.at().decision().adam_count());
  return state;
}

void Survivors::AwaitHolders() {
  if (!trusted()) return;
  for (const Member* holder : members_.holders()) {
    if (!holder->identity.keeps_state()) continue;
    const absl::Duration patience = holder->seen_closing ? kReconnectWindow : heartbeat_timeout_;
    awaited_[holder->identity.incarnation()] = {.deadline = holder->last_heard + patience,
                                                .seen_closing = holder->seen_closing};
  }
}

void Survivors::OnStreamClosed(const Member& member) {
  if (!Awaits(member)) return;
  awaited_[member.identity.incarnation()] = {.deadline = clock_.now() + kReconnectWindow,
                                             .seen_closing = true};
}

const Member* Survivors::FindUnreported() const {
  for (const auto& [incarnation, wait] : awaited_) {
    const Member* member = members_.FindByIncarnation(incarnation);
    if (member != nullptr && !member->holding) return member;
  }
  return nullptr;
}

bool Survivors::MayReturn(uint64_t incarnation, const Wait& wait) const {
  return members_.FindByIncarnation(incarnation) == nullptr && clock_.now() < wait.deadline;
}

bool Survivors::AnyMayReturn() const {
  return std::ranges::any_of(
      awaited_, [&](const auto& entry) { return MayReturn(entry.first, entry.second); });
}

bool Survivors::MoreMayReturn() const {
  int closed = 0;
  for (const auto& [incarnation, wait] : awaited_) {
    if (!MayReturn(incarnation, wait)) continue;
    if (!wait.seen_closing || ++closed > 1) return true;
  }
  return false;
}

std::vector<const Member*> Survivors::Among(std::vector<const Member*> members) const {
  if (!trusted()) return {};
  const v1::StateId wanted = state();
  std::erase_if(members, [&](const Member* one) {
    return !one->holding || one->holding->state().lineage() != wanted.lineage() ||
           one->holding->state().updates() != wanted.updates();
  });
  return members;
}

}  // namespace lockstep
