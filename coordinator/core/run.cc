#include "coordinator/core/run.h"

#include <algorithm>
#include <tuple>
#include <utility>

#include "absl/strings/str_cat.h"
#include "base/exit_code.h"
#include "job/job_file.h"
#include "job/layout.h"

namespace lockstep {
namespace {

// How long a run that has ended waits to tell the holders that are not connected.
constexpr absl::Duration kLinger = absl::Seconds(3);

}  // namespace

Run::Run(Setup setup, absl::Time now)
    : setup_(std::move(setup)),
      roster_(WorldSize(spec().parallel()), setup_.membership, now),
      course_(setup_.job, state_, setup_.read_step),
      catalog_({setup_.job, setup_.run_id, setup_.checkpoint_root}, setup_.checkpoints, state_),
      wall_time_(now),
      last_order_(now),
      now_(now),
      last_progress_(now),
      next_watch_(now) {
  effects_.writes.job = setup_.job;
  if (const std::optional<v1::Checkpoint>& adopted = setup_.adopted) {
    *state_.mutable_head() = StandingAt(*adopted);
    *state_.mutable_cursor()->add_pending() = *adopted;
    catalog_.Commit(adopted->name(), effects_);
    state_.set_recovering(v1::CAUSE_RESUME);
    Note(v1::Event::KIND_CHECKPOINT_ADOPTED, "adopted " + catalog_.FolderOf(adopted->name()));
  }
  for (const std::string& change : setup_.job_changes) Note(v1::Event::KIND_JOB_CHANGED, change);

  const bool changed = !setup_.job_changes.empty();
  if (changed || setup_.new_workers) roster_.EndGeneration();
  if (state_.paused() && !state_.has_finish())
    effects_.notices.emplace_back("the run is paused, until `lockstep resume`");
  rejoining_ = roster_.active();
  if (!roster_.active() && roster_.generation() > 0 && !state_.has_finish() &&
      state_.recovering() == v1::CAUSE_NONE)
    state_.set_recovering(changed ? v1::CAUSE_JOB_CHANGED : v1::CAUSE_RESUME);
}

void Run::Tick(absl::Time now) {
  now_ += std::clamp(now - std::exchange(wall_time_, now), absl::ZeroDuration(), kLongestTick);
}

void Run::OnMessage(StreamId stream, const v1::WorkerMessage& message) {
  if (exit_) return;
  if (message.has_join()) return OnJoin(stream, message.join(), message.generation());
  Member* member = roster_.OnStream(stream);
  if (member == nullptr) return effects_.hang_ups.push_back(stream);
  member->last_heard = now_;
  const bool current = member->rank && message.generation() == roster_.generation();
  if (message.has_heartbeat()) {
    if (current) member->progress = message.heartbeat();
    SendTo({stream}).mutable_heartbeat();
    return;
  }
  if (state_.has_finish()) return;
  if (message.has_leaving()) return OnLeaving(*member);
  // A faulty process stays faulty, whichever generation showed it.
  if (message.has_failure() && (current || message.failure().kind() == v1::Failure::KIND_OWN))
    return OnFailure(*member, message.failure());
  if (!current && message.has_vote())
    return Refuse(stream, message.generation(), message.vote(),
                  "this worker holds no rank in this generation");
  if (!current) return;
  if (message.has_publish()) return OnPublish(message.publish());
  if (message.has_lookup()) return OnLookup(stream, message.lookup().key());
  if (message.has_ready()) return OnReady(*member, message.ready());
  if (message.has_vote()) return OnVote(*member, message.vote());
  if (message.has_shard()) return OnShard(*member, message.shard());
  Lose(*member, v1::CAUSE_WORKER_FAILED, "sent a message that has no place here");
}

void Run::OnStopSignal() {
  stopping_ = true;
  BeginDrain();
}

Effects Run::TakeEffects() {
  if (!exit_) Advance();
  effects_.writes.membership = roster_.TakeChange();
  if (std::exchange(state_changed_, false)) effects_.writes.state = state_;
  return std::exchange(effects_, {});
}

// Each of these may end the generation or the run, and each first checks that it has work to do.
void Run::Advance() {
  const auto running = [&] { return !state_.has_finish() && !exit_; };
  if (running()) WatchMembers();
  if (running()) SettleStep();
  if (running() && drain_deadline_ && CanEndDrain()) EndDrain();
  if (running()) StopIfWanted();
  if (running()) StartGeneration();
  if (running()) OrderIdleRanks();
  if (running()) EnforceStepTimeout();
  if (state_.has_finish()) Linger();
}

void Run::BeginDrain() {
  if (!drain_deadline_) drain_deadline_ = now_ + ToDuration(spec().faults().grace_period());
}

bool Run::CanEndDrain() const {
  if (!RanksHaveState() || now_ >= *drain_deadline_) return true;
  if (course_.open() != nullptr) return false;
  return (Saved() && !course_.at_end()) || !heard_.checkpoint_failure.empty();
}

void Run::EndDrain() {
  drain_deadline_.reset();
  const bool saved = roster_.active() && course_.open() == nullptr && Saved();
  const std::string how =
      saved ? absl::StrCat("stopped by a signal, with step ", course_.position(), " saved")
            : "stopped by a signal, with no new checkpoint";
  std::vector<const Member*> leavers;
  for (const Member* member : roster_.Everyone()) {
    if (member->leaving && member->stream) leavers.push_back(member);
  }
  for (const Member* leaver : leavers) {
    NoteLoss(*leaver, v1::CAUSE_DRAIN, how);
    SendFinish(*leaver->stream, how);
  }
  if (std::ranges::any_of(leavers, [](const Member* one) { return one->rank.has_value(); }))
    EndGeneration(v1::CAUSE_DRAIN);
  for (const Member* leaver : leavers) roster_.Remove(*leaver);
  if (!stopping_) return;
  exit_.emplace().set_outcome(v1::OUTCOME_FAILED);
  exit_->set_message(how);
}

void Run::EnforceStepTimeout() {
  const absl::Duration timeout = ToDuration(spec().faults().step_timeout());
  const bool idle = std::ssize(heard_.ready) == roster_.world_size() && course_.open() == nullptr;
  if (state_.paused() && (!roster_.active() || (idle && !catalog_.RankStillWriting())))
    last_progress_ = now_;
  if (now_ - last_progress_ <= timeout) return;
  const std::string limit = absl::StrCat(absl::FormatDuration(timeout), " (faults.step_timeout)");
  if (!roster_.active()) {
    return End(v1::OUTCOME_FAILED,
               absl::StrCat("only ", roster_.available(), " of ", roster_.world_size(),
                            " workers joined in ", limit));
  }
  if (idle && !heard_.checkpoint_failure.empty())
    return End(v1::OUTCOME_FAILED,
               absl::StrCat("gave up after ", limit, ": ", heard_.checkpoint_failure));

  const int writer = idle ? catalog_.RankStillWriting().value_or(-1) : -1;
  const Member* slowest = *std::ranges::min_element(roster_.holders(), {}, [&](const Member* one) {
    const bool answered = heard_.ready.contains(*one->rank) && course_.open() == nullptr;
    return std::tuple(one->rank != writer, answered || heard_.votes.contains(*one->rank),
                      one->progress.step(), one->progress.phase(), one->progress.in_collective(),
                      one->progress.collectives());
  });
  Lose(*slowest, v1::CAUSE_WORKER_HUNG, "is furthest behind after no progress in " + limit);
}

void Run::End(v1::Outcome outcome, const std::string& message) {
  if (state_.has_finish()) return;
  state_.mutable_finish()->set_outcome(outcome);
  state_.mutable_finish()->set_message(message);
  state_.clear_failures();
  if (outcome == v1::OUTCOME_DONE) {
    state_.clear_paused();
    state_.clear_stop_wanted();
  }
  Note(v1::Event::KIND_END, message);
  last_progress_ = now_;
  std::vector<StreamId> streams;
  for (const Member* member : roster_.Everyone()) {
    if (member->stream) streams.push_back(*member->stream);
  }
  *SendTo(std::move(streams)).mutable_finish() = state_.finish();
  // Only done and diverged outlast this coordinator, and its successor must not wait for these.
  if (outcome == v1::OUTCOME_FAILED || outcome == v1::OUTCOME_BAD_INPUT) roster_.EndGeneration();
}

void Run::End(const absl::Status& failure) {
  End(static_cast<v1::Outcome>(ExitCodeOf(failure)), std::string(failure.message()));
}

// The holders stay in the record until they have been told, in case this coordinator dies first.
void Run::Linger() {
  const bool all_told =
      roster_.connected() == 0 && std::ranges::all_of(roster_.holders(), &Member::leaving);
  if (!all_told && now_ - last_progress_ < kLinger) return;
  roster_.EndGeneration();
  if (!stopping_ && state_.finish().outcome() != v1::OUTCOME_FAILED &&
      now_ - last_progress_ < setup_.linger)
    return;
  exit_ = state_.finish();
}

v1::Event& Run::Note(v1::Event::Kind kind, std::string message, v1::Cause cause) {
  state_changed_ = true;
  ++(*state_.mutable_totals()->mutable_events())[kind];
  v1::Event& event = effects_.writes.events.emplace_back();
  event.set_kind(kind);
  event.set_cause(cause);
  event.set_unix_micros(absl::ToUnixMicros(wall_time_));
  event.set_generation(roster_.generation());
  event.set_step(state_.head().decision().step());
  event.set_message(std::move(message));
  return event;
}

v1::CoordinatorMessage& Run::SendTo(std::vector<StreamId> streams) {
  v1::CoordinatorMessage& message = effects_.sends.emplace_back(std::move(streams)).message;
  message.set_generation(roster_.generation());
  return message;
}

void Run::SendFinish(StreamId stream, const std::string& message) {
  v1::Finish& finish = *SendTo({stream}).mutable_finish();
  finish.set_outcome(v1::OUTCOME_FAILED);
  finish.set_message(message);
}

}  // namespace lockstep
