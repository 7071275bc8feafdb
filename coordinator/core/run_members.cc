// Who comes and goes, and the generations that follow from that.
#include "absl/strings/str_cat.h"
#include "coordinator/core/run.h"
#include "job/job_file.h"

namespace lockstep {
namespace {

constexpr size_t kMostJoinBytes = 512;
constexpr absl::Duration kWatchPeriod = absl::Milliseconds(20);
constexpr absl::Duration kWaitForCause = absl::Seconds(2);
// A live worker whose stream broke is back within this. A standby waits that long for its rank,
// unless a peer has seen the worker die.
constexpr absl::Duration kReconnectWindow = absl::Milliseconds(500);

}  // namespace

void Run::OnJoin(StreamId stream, const v1::Join& join, uint64_t generation) {
  if (roster_.OnStream(stream) != nullptr) return;
  if (!join.run_id().empty() && join.run_id() != setup_.run_id) {
    return SendFinish(stream,
                      absl::StrCat("the coordinator refused this worker: it belongs to run ",
                                   join.run_id(), ", and this is run ", setup_.run_id));
  }
  if (join.ByteSizeLong() > kMostJoinBytes)
    return SendFinish(stream, "the coordinator refused this worker: its name is too long");
  if (roster_.IsFenced(join.incarnation()))
    return SendFinish(
        stream, "the coordinator refused this worker: it was given up for lost, and is fenced");
  const Member* known = roster_.OfIncarnation(join.incarnation());
  if (known != nullptr && known->stream) {
    if (join.attempt() < known->identity.attempt()) return effects_.hang_ups.push_back(stream);
    effects_.hang_ups.push_back(*known->stream);
  }

  Member& member = roster_.Attach(stream, join, now_);
  if (state_.has_finish()) {
    *SendTo({stream}).mutable_finish() = state_.finish();
    return;
  }
  *SendTo({stream}).mutable_welcome()->mutable_faults() = spec().faults();
  if (known == nullptr)
    *Note(v1::Event::KIND_JOIN, member.Name() + " joined").mutable_worker() = join;
  if (!member.rank) {
    SendTo({stream}).mutable_dismissal();
  } else if (generation != roster_.generation()) {
    Assign(member);
  }
}

void Run::OnStreamClosed(StreamId stream) {
  Member* member = roster_.OnStream(stream);
  if (member == nullptr || exit_) return;
  if (member->rank) {
    member->leaving |= state_.has_finish();  // It has been told.
    return roster_.Detach(*member, now_);
  }
  if (!state_.has_finish()) NoteLoss(*member, v1::CAUSE_WORKER_LOST, "is gone");
  roster_.Remove(*member);
}

void Run::OnLeaving(Member& member) {
  member.leaving = true;
  if (member.rank) return BeginDrain();
  NoteLoss(member, v1::CAUSE_DRAIN, "stopped by a signal");
  SendFinish(*member.stream, "stopped by a signal");
  roster_.Remove(member);
}

void Run::OnFailure(Member& member, const v1::Failure& failure) {
  const std::string message = absl::StrCat(member.Name(), ": ", failure.message());
  switch (failure.kind()) {
    case v1::Failure::KIND_BAD_INPUT:
      return End(v1::OUTCOME_BAD_INPUT, message);
    case v1::Failure::KIND_PEER_LOST:
      if (!heard_.symptom) heard_.symptom = {now_ + kWaitForCause, message};
      return;
    case v1::Failure::KIND_HOST:
      // It outranks the lost peer that others now report. A peer whose host died takes this long to
      // show.
      if (heard_.symptom && heard_.symptom->rank_on_bad_host) return;
      heard_.symptom = {now_ + ToDuration(spec().faults().heartbeat_timeout()) + kWaitForCause,
                        failure.message(), member.rank};
      return;
    case v1::Failure::KIND_DAMAGED_CHECKPOINT:
      catalog_.MarkDamaged(roster_.loaded().name(), failure.message());
      Note(v1::Event::KIND_CHECKPOINT_DAMAGED,
           absl::StrCat("cannot use the checkpoint of step ", roster_.loaded().step(), ": ",
                        failure.message()))
          .set_step(roster_.loaded().step());
      return EndGeneration(v1::CAUSE_RESUME);
    default:
      return Lose(member, v1::CAUSE_WORKER_FAILED, "failed: " + failure.message());
  }
}

void Run::WatchMembers() {
  if (rejoining_ && roster_.absent() == 0) {
    rejoining_ = false;
    if (cursor().started()) NoteRecovery(v1::CAUSE_COORDINATOR_RESTART, 0, "every worker is back");
  }
  if (now_ < next_watch_ && !heard_.symptom) return;
  next_watch_ = now_ + kWatchPeriod;

  if (roster_.absent() > 0) WatchAbsentHolders();
  const absl::Duration silence = ToDuration(spec().faults().heartbeat_timeout());
  // One at a time, since a loss may remove others too.
  for (const Member* member : roster_.Everyone()) {
    if (now_ - member->last_heard <= silence) continue;
    if (!member->stream) return Lose(*member, v1::CAUSE_WORKER_LOST, "is gone");
    return Lose(*member, v1::CAUSE_WORKER_HUNG,
                absl::StrCat("has been silent for ", absl::FormatDuration(silence),
                             " (faults.heartbeat_timeout)"));
  }
  if (heard_.symptom && now_ >= heard_.symptom->due) {
    const std::string what = heard_.symptom->message;
    if (const std::optional<int> rank = heard_.symptom->rank_on_bad_host)
      return BlameHost(*roster_.holders()[*rank], what);
    Note(v1::Event::KIND_LOSS, what, v1::CAUSE_COLLECTIVE_FAILED);
    EndGeneration(v1::CAUSE_COLLECTIVE_FAILED);
    CountFailure(what);
  }
}

// An absent holder is worth waiting for while the generation can go on, and has state to lose.
void Run::WatchAbsentHolders() {
  const bool replaceable = roster_.CanFillRanks();
  const bool drained = course_.open() == nullptr && cursor().started() && Saved();
  for (const Member* holder : roster_.holders()) {
    if (holder->stream) continue;
    const bool overdue = holder->dropped && now_ - holder->last_heard >= kReconnectWindow;
    if (replaceable && drained && !holder->dropped) return EndGeneration(v1::CAUSE_DRAIN);
    if (!heard_.symptom && !(replaceable && overdue)) continue;
    const std::string what = holder->Name() + " is gone";
    EndGeneration(v1::CAUSE_WORKER_LOST);
    return CountFailure(what);
  }
}

void Run::NoteLoss(const Member& member, v1::Cause cause, const std::string& how) {
  const bool seen =
      member.rank && cause != v1::CAUSE_DRAIN && member.progress.phase() != v1::PHASE_JOINING;
  v1::Event& event =
      Note(v1::Event::KIND_LOSS,
           absl::StrCat(member.Name(), " ", how, seen ? ", last seen " + member.Whereabouts() : ""),
           cause);
  *event.mutable_worker() = member.identity;
  if (!member.rank) return;
  event.set_rank(*member.rank);
  *state_.mutable_last_loss() = event;
}

void Run::Lose(const Member& member, v1::Cause cause, const std::string& how) {
  const std::string what = absl::StrCat(member.Name(), " ", how);
  const bool held_a_rank = member.rank.has_value();
  if (member.stream) {
    NoteLoss(member, cause, how);
    SendFinish(*member.stream, "the coordinator has fenced this worker: it " + how);
  }
  const uint64_t incarnation = member.identity.incarnation();
  if (held_a_rank) EndGeneration(cause);
  roster_.Fence(incarnation);
  if (held_a_rank) CountFailure(what);
}

// More restarts would not help once one host has been blamed twice, or three hosts once.
void Run::BlameHost(const Member& holder, const std::string& why) {
  const std::string name = holder.Name(), host = holder.identity.host();
  Lose(holder, v1::CAUSE_WORKER_FAILED, "failed: " + why);
  blamed_hosts_.insert(host);
  if (blamed_hosts_.count(host) < 2 && blamed_hosts_.size() < 3) return;
  // Hosts that have trained before may mend by themselves, so that end is not final.
  End(state_.totals().steps() == 0 ? v1::OUTCOME_BAD_INPUT : v1::OUTCOME_FAILED,
      absl::StrCat("gave up, since a new worker did not help: ", name, ": ", why));
}

void Run::CountFailure(const std::string& what) {
  state_.set_failures(state_.failures() + 1);
  if (state_.failures() <= spec().faults().max_restarts()) return;
  End(v1::OUTCOME_FAILED, absl::StrCat("gave up after ", spec().faults().max_restarts(),
                                       " restarts with no progress (faults.max_restarts): ", what));
}

void Run::EndGeneration(v1::Cause cause) {
  for (const Member* holder : roster_.holders()) {
    if (!holder->stream)
      NoteLoss(*holder, cause == v1::CAUSE_DRAIN ? cause : v1::CAUSE_WORKER_LOST, "is gone");
  }
  SendTo(roster_.StreamsOfHolders()).mutable_dismissal();
  // The first cause stands until a generation has started. A run that has not begun has none.
  if (cursor().started()) state_.set_recovering(cause);
  state_.mutable_cursor()->clear_pending();
  state_changed_ = true;
  roster_.EndGeneration();
  heard_ = {};
  rejoining_ = false;
  last_progress_ = now_;
}

void Run::StartGeneration() {
  if (roster_.active() || roster_.connected() < roster_.world_size() || !roster_.CanFillRanks())
    return;
  const absl::StatusOr<std::optional<v1::Checkpoint>> load = catalog_.NewestWhole();
  if (const absl::Status begun = load.ok() ? course_.BeginAt(*load) : load.status(); !begun.ok())
    return End(begun);
  roster_.StartGeneration(*load);
  state_changed_ = true;
  last_progress_ = now_;
  for (const Member* holder : roster_.holders()) Assign(*holder);
}

void Run::Assign(const Member& holder) {
  v1::Assignment& assignment = *SendTo({*holder.stream}).mutable_assignment();
  *assignment.mutable_job() = setup_.job;
  assignment.set_run_id(setup_.run_id);
  assignment.set_rank(*holder.rank);
  assignment.set_local_rank(holder.identity.local_rank());
  assignment.set_local_workers(roster_.RanksOnHostOf(holder));
  assignment.set_arm_bit_flips(!state_.totals().events().contains(v1::Event::KIND_AUDIT_FAILED));
  // Before its first step a run is bound to nothing.
  if (state_.head().decision().step() > 0 || state_.totals().steps() > 0)
    *assignment.mutable_gpu_choices() = state_.gpu_choices();
  if (roster_.loaded().name().empty()) return;
  assignment.set_checkpoint(catalog_.FolderOf(roster_.loaded().name()));
  assignment.set_checkpoint_step(roster_.loaded().step());
}

}  // namespace lockstep
