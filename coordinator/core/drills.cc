#include "coordinator/core/drills.h"

#include <algorithm>

namespace lockstep {
namespace {

constexpr double kKickFactor = 1000;

}  // namespace

void AddDrills(const v1::JobSpec& spec, const Membership& members, v1::DrillState& state,
               v1::StepOrder& order) {
  for (const v1::Drill& drill : spec.inject()) {
    const Member* aimed_at =
        members.holders()[StandInFor(drill.rank(), spec.parallel(), members.layout())];
    const bool first_time = drill.step() == order.step() && drill.step() > state.computed_step();
    const Member* victim = nullptr;
    if (drill.value() == v1::Drill::VALUE_GLITCH && first_time) victim = aimed_at;
    if (drill.value() == v1::Drill::VALUE_FAULTY && drill.step() <= order.step()) {
      const auto bound = std::ranges::find_if(state.victims(), [&](const auto& one) {
        return one.step() == drill.step() && one.rank() == drill.rank();
      });
      if (bound != state.victims().end()) {
        victim = members.FindByIncarnation(bound->worker());
      } else if (first_time) {
        victim = aimed_at;
        v1::DrillState::Victim& added = *state.add_victims();
        added.set_step(drill.step());
        added.set_rank(drill.rank());
        added.set_worker(victim->identity.incarnation());
      }
    }
    if (victim != nullptr && victim->rank) (*order.add_spoil() = drill).set_rank(*victim->rank);
  }
}

void Kick(const v1::JobSpec& spec, v1::DrillState& state, v1::Decision& decision) {
  if (decision.step() <= state.decided_step()) return;
  state.set_decided_step(decision.step());
  for (const v1::Drill& drill : spec.inject()) {
    if (drill.value() == v1::Drill::VALUE_KICK && drill.step() == decision.step())
      decision.set_learning_rate(decision.learning_rate() * kKickFactor);
  }
}

}  // namespace lockstep
