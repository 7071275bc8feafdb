// The part of Run that obeys signals and operators, and ends the coordinator.
#include <algorithm>

#include "absl/strings/str_cat.h"
#include "base/error.h"
#include "base/release.h"
#include "coordinator/core/names.h"
#include "coordinator/core/run.h"

namespace lockstep {
namespace {

// How long a run that has ended waits for absent holders, to tell them the outcome.
constexpr absl::Duration kWaitToTellHolders = absl::Seconds(3);

}  // namespace

// Drains and exits --------------------------------------------------------------------------------

void Run::OnStopSignal(bool patient) {
  signalled_ = true;
  BeginDrain(patient);
}

// A worker was signalled to stop. A holder stays for a drain, and so does a survivor whose state
// may yet be saved. A standby may go at once.
void Run::OnLeaving(const Member& member, bool patient) {
  members_.MarkLeaving(member);
  if (member.rank || (survivors_.Awaits(member) && MayYetSave())) return BeginDrain(patient);
  survivors_.Forget(member.identity.incarnation());
  events_.AddWorkerLost(member, v1::CAUSE_DRAIN, "stopped by a signal");
  outbox_.TellToExit(*member.stream, "stopped by a signal");
  members_.Remove(member);
}

void Run::BeginDrain(bool patient) {
  drain_deadline_ =
      std::min(drain_deadline_.value_or(absl::InfiniteFuture()),
               patient ? absl::InfiniteFuture() : clock_.now() + timeouts_.grace_period);
}

// Lets the signalled processes exit once the state is saved, or can no longer be.
void Run::FinishDrain() {
  if (!drain_deadline_) return;
  if (ranks_have_state() && clock_.now() < *drain_deadline_) {
    if (phase_ == RunPhase::kStepping) return;
    // A run whose last step is saved is about to end as done, which is the better exit.
    const bool saved = position_saved() && !steps_.all_steps_done();
    // A patient drain tries a failed checkpoint again, until `faults.step_timeout`.
    const bool patient = *drain_deadline_ == absl::InfiniteFuture();
    if (!saved && (patient || checkpoints_.last_failure().empty())) return;
  }
  if (!ranks_have_state() && clock_.now() < *drain_deadline_ && MayYetSave()) return;
  drain_deadline_.reset();
  // Ranks that are loading a checkpoint have nothing that it lacks.
  const bool has_state = phase_ != RunPhase::kWaitingForWorkers || survivors_.trusted();
  const bool saved = has_state && phase_ != RunPhase::kStepping && position_saved();
  const std::string how =
      saved ? absl::StrCat("stopped by a signal, with step ", steps_.position(), " saved")
            : "stopped by a signal, with no new checkpoint";

  std::vector<const Member*> leavers = members_.Everyone();
  std::erase_if(leavers, [](const Member* one) { return !one->leaving || !one->stream; });
  for (const Member* leaver : leavers) {
    events_.AddWorkerLost(*leaver, v1::CAUSE_DRAIN, how);
    outbox_.TellToExit(*leaver->stream, how);
  }
  if (std::ranges::any_of(leavers, [](const Member* one) { return one->rank.has_value(); }))
    BecomeWaitingForWorkers(v1::CAUSE_DRAIN);
  for (const Member* leaver : leavers) {
    survivors_.Forget(leaver->identity.incarnation());
    members_.Remove(*leaver);
  }
  if (!signalled_) return;
  exit_.emplace().set_outcome(v1::OUTCOME_FAILED);
  exit_->set_message(how);
}

// The holders stay in the record until they have been told the outcome, so that the next
// coordinator tells them if this one dies first.
void Run::ExitOnceWorkersKnow() {
  const absl::Duration since_end = clock_.now() - last_progress_;
  const bool all_told =
      members_.connected() == 0 && std::ranges::all_of(members_.holders(), &Member::leaving);
  if (!all_told && since_end < kWaitToTellHolders) return;
  members_.EndGeneration();
  if (!signalled_ && finish_->outcome() != v1::OUTCOME_FAILED && since_end < linger_) return;
  exit_ = finish_;
}

// Operators ---------------------------------------------------------------------------------------

absl::Status Run::OnCommand(v1::CommandRequest::Kind kind) {
  if (phase_ == RunPhase::kEnded) return BadInput("the run has ended: ", finish_->message());
  switch (kind) {
    case v1::CommandRequest::KIND_PAUSE:
      requests_.pause = true;
      break;
    case v1::CommandRequest::KIND_RESUME:
      requests_.pause = requests_.stop = false;
      guard_.OnResumed();
      break;
    case v1::CommandRequest::KIND_CHECKPOINT:
      if (!ranks_have_state() && !survivors_.trusted())
        return PassingError("no ranks hold the run's state just now, so there is nothing to save");
      if (!ranks_have_state() && !position_saved() && !MayYetSave())
        return PassingError(ReasonNotToRescue());
      requests_.checkpoint = !position_saved() && !checkpoints_.IsWriting(steps_.position());
      break;
    case v1::CommandRequest::KIND_STOP:
      requests_.stop = true;
      break;
    default:
      return BadInput("the coordinator does not know command ", static_cast<int>(kind), ".");
  }
  events_.Add(v1::Event::KIND_COMMAND, "an operator asked for: " + NameOf(kind));
  return absl::OkStatus();
}

// Workers that have the run's state save it first. Without them the run stops at once, since the
// record has all that they would redo. A run that has decided its last step completes instead.
void Run::StopIfRequested() {
  if (!requests_.stop) return;
  const bool can_stop = ranks_have_state()
                            ? idle_and_saved() && !steps_.all_steps_done()
                            : steps_.head().decision().step() < spec().steps() && !MayYetSave();
  if (!can_stop) return;
  const std::string saved = (ranks_have_state() || survivors_.trusted()) && position_saved()
                                ? absl::StrCat("step ", steps_.position(), " saved")
                                : "no new checkpoint";
  BecomeEnded(v1::OUTCOME_DONE, absl::StrCat("stopped by an operator, with ", saved,
                                             ". Start the run again to go on."));
}

v1::RunStatus Run::Status() const {
  v1::RunStatus status = StoredStatus(run_id_, spec(), State());
  status.set_unix_micros(absl::ToUnixMicros(clock_.wall_time()));
  status.set_release(kRelease);
  status.set_generation(members_.generation());
  status.set_workers_connected(members_.connected());
  if (phase_ == RunPhase::kEnded) return status;
  status.set_state(StateForOperators());
  time_.AddOpenStretch(clock_.wall_time(), *status.mutable_totals());
  if (!storage_open_) status.set_detail("the coordinator is waiting for the checkpoints' storage");
  if (guard_.inquiring()) status.set_diagnosing(steps_.head().decision().step() + 1);
  if (const std::string wait = DescribeWait(); !wait.empty() && !status.undecided())
    status.set_detail(wait);
  if (const std::optional<Partition>& partition = partitions_.partition()) {
    status.set_partition(partition->message);
    status.set_detail(partition->message);
  }
  status.set_checkpoint_under_way(requests_.checkpoint || checkpoints_.any_pending() ||
                                  (phase_ == RunPhase::kLoading && NeedsCheckpoint()));
  if (members_.has_holders()) status.set_split_groups(split_groups_);
  AddRankStatuses(members_, generation_, phase_, clock_.now(), status);
  return status;
}

// Operators see the phase together with the hold and any absent holders.
v1::State Run::StateForOperators() const {
  const bool waiting =
      phase_ == RunPhase::kWaitingForWorkers || members_.absent() > 0 || partitions_.partition();
  const bool loading = phase_ == RunPhase::kLoading;
  const bool rescuing = ranks_have_state() ? MaySaveWithoutAbsentHolders() : MayYetSave();
  if (requests_.pause && rescuing) return v1::STATE_SAVING;
  if (requests_.pause && (waiting || loading || idle_and_saved())) return v1::STATE_PAUSED;
  if (waiting) return v1::STATE_WAITING;
  if (loading) return v1::STATE_LOADING;
  if (HoldWantsCheckpoint()) return v1::STATE_SAVING;
  return steps_.catching_up() ? v1::STATE_CATCHING_UP : v1::STATE_TRAINING;
}

v1::TimeUse Run::UseOfTime() const {
  if (phase_ == RunPhase::kLoading) return v1::TIME_USE_LOADING;
  const bool disturbed = members_.absent() > 0 || partitions_.partition();
  if (phase_ == RunPhase::kStepping && !disturbed)
    return steps_.catching_up() ? v1::TIME_USE_REDOING : v1::TIME_USE_TRAINING;
  if (phase_ == RunPhase::kIdle && !disturbed && !position_saved()) return v1::TIME_USE_SAVING;
  return requests_.pause ? v1::TIME_USE_PAUSED : v1::TIME_USE_WAITING;
}

}  // namespace lockstep
