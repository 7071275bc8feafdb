// What people ask of a run, and what they are told of it.
#include "absl/strings/str_cat.h"
#include "base/error.h"
#include "coordinator/core/names.h"
#include "coordinator/core/run.h"
#include "job/layout.h"

namespace lockstep {

absl::Status Run::OnCommand(v1::CommandRequest::Kind kind) {
  if (state_.has_finish()) return BadInput("the run has ended: ", state_.finish().message());
  switch (kind) {
    case v1::CommandRequest::KIND_PAUSE:
      state_.set_paused(true);
      break;
    case v1::CommandRequest::KIND_RESUME:
      state_.clear_paused();
      state_.clear_stop_wanted();
      break;
    case v1::CommandRequest::KIND_CHECKPOINT:
      if (!RanksHaveState())
        return absl::UnavailableError(
            "no ranks hold the run's state just now, so there is nothing to save");
      state_.set_checkpoint_wanted(!Saved() && !catalog_.IsWriting(course_.position()));
      break;
    case v1::CommandRequest::KIND_STOP:
      state_.set_stop_wanted(true);
      break;
    default:
      return BadInput("the coordinator does not know command ", static_cast<int>(kind), ".");
  }
  Note(v1::Event::KIND_COMMAND,
       "an operator asked for: " + WithoutPrefix(v1::CommandRequest::Kind_Name(kind), "KIND_"));
  return absl::OkStatus();
}

// Ranks that have not started have nothing to save: the record has all that they would redo.
void Run::StopIfWanted() {
  if (!state_.stop_wanted()) return;
  const bool working = RanksHaveState();
  if (working && (course_.open() != nullptr || !Saved() || course_.at_end())) return;
  if (!working && state_.head().decision().step() >= spec().steps()) return;
  End(v1::OUTCOME_DONE, absl::StrCat("stopped by an operator, with ",
                                     working ? absl::StrCat("step ", course_.position(), " saved")
                                             : "no new checkpoint",
                                     ". Start the run again to go on."));
}

v1::State Run::CurrentState() const {
  const bool working = RanksHaveState() && roster_.absent() == 0;
  const bool settled = !working || (course_.open() == nullptr && Saved());
  if (state_.paused() && settled) return v1::STATE_PAUSED;
  if (!roster_.active() || roster_.absent() > 0) return v1::STATE_WAITING;
  if (!working) return v1::STATE_LOADING;
  if (!MayGoOn()) return v1::STATE_SAVING;
  return course_.catching_up() ? v1::STATE_CATCHING_UP : v1::STATE_TRAINING;
}

v1::RunStatus Run::Status() const {
  v1::RunStatus status = StoredStatus(setup_.run_id, spec(), state_);
  status.set_unix_micros(absl::ToUnixMicros(wall_time_));
  status.set_generation(roster_.generation());
  status.set_workers_connected(roster_.connected());
  if (state_.has_finish()) return status;
  status.set_state(CurrentState());
  status.set_checkpoint_under_way(state_.checkpoint_wanted() || !cursor().pending().empty());
  const bool voting = course_.open() != nullptr;
  for (const Member* holder : roster_.holders()) {
    v1::RankStatus& rank = *status.add_ranks();
    rank.set_rank(*holder->rank);
    rank.set_host(holder->identity.host());
    rank.set_pid(holder->identity.pid());
    rank.set_connected(holder->stream.has_value());
    rank.set_awaited(voting ? !heard_.votes.empty() && !heard_.votes.contains(rank.rank())
                            : !heard_.ready.empty() && !heard_.ready.contains(rank.rank()));
    *rank.mutable_progress() = holder->progress;
    rank.set_silent_seconds(absl::ToDoubleSeconds(now_ - holder->last_heard));
    rank.set_compute_seconds(holder->compute_seconds);
  }
  return status;
}

v1::RunStatus StoredStatus(const std::string& run_id, const v1::JobSpec& spec,
                           const v1::RunState& state) {
  v1::RunStatus status;
  status.set_run_id(run_id);
  status.set_steps(spec.steps());
  status.set_position(state.cursor().at().decision().step());
  *status.mutable_head() = state.head();
  if (state.has_validation()) *status.mutable_validation() = state.validation();
  *status.mutable_totals() = state.totals();
  status.set_workers_needed(WorldSize(spec.parallel()));
  status.set_detail(state.has_finish() ? state.finish().message() : state.last_loss().message());
  if (!state.has_finish()) {
    status.set_state(v1::STATE_NOT_RUNNING);
  } else if (state.finish().outcome() == v1::OUTCOME_DONE) {
    status.set_state(state.head().decision().step() < spec.steps() ? v1::STATE_STOPPED
                                                                   : v1::STATE_DONE);
  } else {
    status.set_state(state.finish().outcome() == v1::OUTCOME_DIVERGED ? v1::STATE_DIVERGED
                                                                      : v1::STATE_FAILED);
  }
  return status;
}

}  // namespace lockstep
