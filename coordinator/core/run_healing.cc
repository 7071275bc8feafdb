// The part of Run that works between generations. It hears what the survivors hold, and
// chooses the next generation's size, its workers and the source of its state.
#include <algorithm>
#include <set>
#include <utility>

#include "absl/strings/str_cat.h"
#include "coordinator/core/placement.h"
#include "coordinator/core/run.h"

namespace lockstep {
namespace {

constexpr int kMostBadCopies = 2;  // In one recovery. After that, the state goes through storage.

}  // namespace

// What the survivors hold -------------------------------------------------------------------------

// An answer to an older dismissal says nothing, since the worker may have had a rank since.
void Run::OnHolding(const Member& member, const v1::Holding& holding) {
  if (member.rank || holding.generation() != members_.generation()) return;
  members_.SetHolding(member, IsPossible(holding, spec().parallel()) ? holding : v1::Holding());
  copies_compared_ = false;
  if (survivors_.Among({&member}).empty()) return;
  OnUpdateSize(Position::OfRank(holding.rank(), WithReplicas(spec().parallel(), holding.data())),
               holding.update());
}

// The ranks that agree are no better than those that differ, whose gradients they have added.
void Run::FailAudit(const std::string& what) {
  events_.Add(v1::Event::KIND_AUDIT_FAILED, what, v1::CAUSE_AUDIT_FAILED)
      .set_step(steps_.position() + 1);
  survivors_.Distrust("an audit has failed");
  steps_.DoubtRows();
  guard_.Reset();
}

// A heal or a rescue would preserve a corruption, so an audit comes first.
void Run::CompareCopies() {
  if (phase_ != RunPhase::kWaitingForWorkers || spec().audit().every_steps() == 0 ||
      copies_compared_ || survivors_.FindUnreported() != nullptr)
    return;
  copies_compared_ = true;
  const std::string difference = CopiesAmong(members_.Everyone()).DescribeDifference();
  if (difference.empty()) return;
  std::string what =
      absl::StrCat("the audit after step ", steps_.position(), " failed: ", difference);
  checkpoints_.CutShort();
  // A rescue may have saved these very copies before the last of them was reported.
  const bool suspect = position_saved() && members_.loaded().step() != steps_.position();
  const bool first_ever = events_.CountOf(v1::Event::KIND_CHECKPOINT) == 1 &&
                          !events_.HasHappened(v1::Event::KIND_CHECKPOINT_ADOPTED);
  if (suspect && (first_ever || checkpoints_.HasWholeBefore(steps_.position()))) {
    checkpoints_.Supersede(steps_.position(), effects_);
    what += ". The checkpoint of that step is dropped";
  } else if (suspect) {
    what += ". The checkpoint of that step may have the fault too, but there is no older one";
  }
  FailAudit(what);
}

void Run::OnBadCopy(const Member& holder, const std::string& complaint) {
  const std::string what = absl::StrCat(holder.Name(), " cannot be healed: ", complaint);
  events_.Add(v1::Event::KIND_HEAL_FAILED, what).set_rank(*holder.rank);
  ++bad_copies_;
  BecomeWaitingForWorkers(v1::CAUSE_COLLECTIVE_FAILED);
  CountFailure(what);
}

// The next generation -----------------------------------------------------------------------------

void Run::FillRanks() {
  if (phase_ != RunPhase::kWaitingForWorkers) return;
  if (!members_.CanGoOn()) {
    too_few_until_ = clock_.now();
    placement_deadline_.reset();
  }
  if (!storage_open_ || checking_damage_ || drain_deadline_ || giving_up_ || !members_.CanGoOn() ||
      survivors_.FindUnreported() != nullptr || RejectCpuAmongGpus())
    return;
  std::vector<const Member*> candidates = members_.Candidates(clock_.now());
  if (std::ssize(candidates) > members_.world_size())
    std::erase(candidates, members_.FindByIncarnation(guard_.benched()));
  const Copies copies = CopiesAmong(candidates);
  const std::optional<std::string> obstacle = ReasonNotToHeal(copies, candidates);
  // Survivors that cannot heal the ranks may still save every step, in a checkpoint to load.
  if (obstacle && MayYetSave()) return;
  // The first survivors to reconnect must not pass on a state that a later one would dispute.
  if (!obstacle && survivors_.MoreMayReturn()) return;

  // A heal waits for as many replicas as the run had. Ranks that load a checkpoint wait for all,
  // since the steps to redo may have had all.
  const int best = obstacle ? spec().parallel().data() : steps_.best_replicas();
  const int awaited = obstacle ? best : std::min(best, events_.last_replicas());
  Opening opening = {.data = std::min(best, ReplicasOf(candidates.size()))};
  if (opening.data < awaited && WaitsBeforeShrinking(/*heals=*/!obstacle)) {
    last_progress_ = clock_.now();  // This wait may outlast `faults.step_timeout`.
    placement_deadline_.reset();
    return;
  }

  if (obstacle) {
    opening.seats.resize(WorldSize(WithReplicas(spec().parallel(), opening.data)));
    opening.why_not_healed = *obstacle;
  } else {
    copies.PlanHealing(members_.generation(), opening);
  }
  if (PlaceOrWait(candidates, opening)) BecomeLoading(std::move(opening));
}

// Survivors keep their ranks, so a split would slow every step from here on. A worker that its
// supervisor is starting, or that is in its checkup, is worth a short wait.
bool Run::PlaceOrWait(const std::vector<const Member*>& candidates, Opening& opening) {
  const v1::ParallelSpec layout = WithReplicas(spec().parallel(), opening.data);
  const std::set<const Member*> seated(opening.seats.begin(), opening.seats.end());
  std::vector<const Member*> free = candidates;
  std::erase_if(free, [&](const Member* one) { return seated.contains(one); });
  opening.placed = PlaceRanks(layout, opening.seats, free, members_.suspects());

  const std::vector<const Member*> expected = members_.StandInsForExpected(clock_.now());
  if (expected.empty()) return true;
  free.insert(free.end(), expected.begin(), expected.end());
  const Spread hoped_for =
      SpreadOf(layout, PlaceRanks(layout, opening.seats, free, members_.suspects()));
  if (hoped_for >= SpreadOf(layout, opening.placed)) return true;
  if (!placement_deadline_) placement_deadline_ = clock_.now() + timeouts_.heartbeat;
  last_progress_ = clock_.now();  // This wait has its own limit.
  return clock_.now() >= *placement_deadline_;
}

void Run::WarnOfSplitGroups() {
  const std::string before =
      std::exchange(split_groups_, DescribeSplitGroups(members_.layout(), members_.holders()));
  if (!split_groups_.empty() && split_groups_ != before)
    events_.AddNotice("warning: " + split_groups_);
}

bool Run::WaitsBeforeShrinking(bool heals) const {
  if (recovery_.cause() == v1::CAUSE_RESIZE) return false;
  if (heals) return clock_.now() - waiting_since_ < timeouts_.shrink_after;
  // Workers that start together are never ready together, so the first few wait in any case.
  return clock_.now() - too_few_until_ < std::max(timeouts_.shrink_after, timeouts_.heartbeat);
}

std::optional<std::string> Run::ReasonNotToHeal(
    const Copies& copies, const std::vector<const Member*>& candidates) const {
  if (!survivors_.trusted()) return survivors_.why_distrusted();
  if (!std::ranges::all_of(candidates, [](auto* one) { return one->identity.keeps_state(); }))
    return "a worker is of a release that cannot heal";
  if (bad_copies_ >= kMostBadCopies)
    return absl::StrCat(bad_copies_, " copies in a row were spoilt on their way");
  if (copies.whole()) return std::nullopt;
  if (CopiesAmong(members_.Everyone()).whole())
    return "the state is on workers that cannot be given a rank";
  return copies.DescribeLoss(members_.layout());
}

bool Run::RejectCpuAmongGpus() {
  const bool began_on_cpus = steps_.steps_ever_decided() > 0 && steps_.gpu_choices().micro() == 0;
  const Member* odd = began_on_cpus ? nullptr : FindCpuAmongGpus(members_);
  if (odd == nullptr) return false;
  Reject(*odd,
         "has no usable GPU, and other workers have. Set device to cuda to see why, or to cpu.",
         /*lasting=*/true);
  return true;
}

int Run::ReplicasOf(size_t workers) const {
  const v1::ParallelSpec& parallel = spec().parallel();
  const int copies = static_cast<int>(workers) / PartsOfState(parallel);
  return std::min(copies * ZeroGroupSize(parallel), parallel.data());
}

bool Run::ResizeIsDue() const {
  const int now = members_.layout().data();
  if (!ranks_have_state() || members_.absent() > 0 || steps_.best_replicas() == now) return false;
  if (steps_.best_replicas() < now) return true;
  return ReplicasOf(members_.connected()) > now &&
         ReplicasOf(members_.Candidates(clock_.now()).size()) > now;
}

}  // namespace lockstep
