// The part of Run that has survivors write a checkpoint while a rank is empty.
#include <algorithm>
#include <ranges>
#include <set>

#include "coordinator/core/run.h"

namespace lockstep {
namespace {

// A standby or a restarted process is there sooner, and would only cut the rescue short.
constexpr absl::Duration kWaitBeforeRescue = absl::Milliseconds(500);

}  // namespace

void Run::Rescue() {
  if (phase_ != RunPhase::kWaitingForWorkers) return;
  const auto gone = [&](StreamId stream) { return members_.FindByStream(stream) == nullptr; };
  if (std::ranges::any_of(std::views::keys(rescue_.awaited), gone)) checkpoints_.CutShort();
  if (checkpoints_.any_pending()) return;
  rescue_ = {};

  const bool no_successor = clock_.now() - waiting_since_ >= kWaitBeforeRescue;
  // The command was taken before the survivors' reports showed that it could not be met.
  if (requests_.checkpoint && no_successor && !members_.CanGoOn() && !position_saved() &&
      !MayYetSave()) {
    requests_.checkpoint = false;
    events_.Add(v1::Event::KIND_CHECKPOINT_FAILED, "no checkpoint: " + ReasonNotToRescue());
  }
  const bool wanted = no_successor || requests_.checkpoint || HoldWantsCheckpoint() || giving_up_;
  if (!wanted || position_saved() || !storage_open_ || !checkpoints_.MayRetry(clock_.now()) ||
      survivors_.FindUnreported() != nullptr)
    return;
  // As for a heal, all copies are compared first. A drain keeps half of its time for writing.
  const bool hurried =
      drain_deadline_ && *drain_deadline_ - clock_.now() <= timeouts_.grace_period / 2;
  if (survivors_.MoreMayReturn() && !hurried) return;
  const Copies copies = CopiesAmong(members_.Everyone());
  if (!copies.whole()) return;

  const v1::CheckpointOrder order = BeginCheckpoint();
  rescue_.folder = order.folder();
  for (const auto& [member, turn] : copies.PlanRescue()) {
    v1::Rescue& rescue = *outbox_.To(*member->stream).mutable_rescue();
    *rescue.mutable_checkpoint() = order;
    *rescue.mutable_state() = survivors_.state();
    rescue.set_writer(rescue_.writers++);
    rescue.set_turn(turn.index);
    rescue.set_turns(turn.size);
    rescue_.awaited[*member->stream] = rescue.writer();
  }
}

void Run::OnRescued(const Member& member, const v1::RescueReport& report) {
  if (phase_ != RunPhase::kWaitingForWorkers || report.folder() != rescue_.folder) return;
  const auto writer = rescue_.awaited.extract(*member.stream);
  if (!writer) return;
  // The writer may have found its state spoilt, so it is asked again what it holds.
  if (!report.shard().has_written()) {
    members_.SetHolding(member, std::nullopt);
    Dismiss({*member.stream});
  }
  OnShard({writer.mapped(), rescue_.writers}, report.shard());
}

bool Run::MayYetSave() const {
  if (!survivors_.trusted() || position_saved()) return false;
  if (phase_ == RunPhase::kLoading) return true;
  if (!checkpoints_.last_failure().empty()) return false;
  return checkpoints_.any_pending() || survivors_.FindUnreported() != nullptr ||
         survivors_.AnyMayReturn() || CopiesAmong(members_.Everyone()).whole();
}

bool Run::MaySaveWithoutAbsentHolders() const {
  if (!ranks_have_state() || members_.absent() == 0 || !survivors_.trusted() || position_saved())
    return false;
  std::set<int> parts;
  for (const Member* holder : members_.holders()) {
    if (holder->stream && holder->identity.keeps_state())
      parts.insert(Position::OfRank(*holder->rank, members_.layout()).part());
  }
  return std::ssize(parts) == PartsOfState(members_.layout());
}

// A worker begins a rescue only after its checkup, which has no deadline.
bool Run::RescueIsBeingWritten() const {
  const auto in_checkup = [&](StreamId stream) {
    const Member* writer = members_.FindByStream(stream);
    return writer != nullptr && writer->fitness != Member::Fitness::kFit;
  };
  return phase_ == RunPhase::kWaitingForWorkers && checkpoints_.any_pending() &&
         checkpoints_.last_failure().empty() &&
         std::ranges::none_of(std::views::keys(rescue_.awaited), in_checkup);
}

std::string Run::ReasonNotToRescue() const {
  if (!checkpoints_.last_failure().empty()) return checkpoints_.last_failure();
  return "the workers that are left do not hold the whole state, so they cannot save it";
}

}  // namespace lockstep
