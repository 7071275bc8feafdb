#include "coordinator/core/run.h"

#include <algorithm>
#include <utility>

#include "absl/log/check.h"
#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "base/error.h"
#include "coordinator/core/decide.h"
#include "coordinator/core/names.h"
#include "job/job_version.h"
#include "job/layout.h"

namespace lockstep {
namespace {

// How long a run that has ended waits for absent holders, to tell them the outcome.
constexpr absl::Duration kWaitToTellHolders = absl::Seconds(3);

// The record has no field for the phase. This is the one place where it is derived.
RunPhase RestorePhase(bool ended, const Membership& members, const StepLog& steps) {
  if (ended) return RunPhase::kEnded;
  if (!members.has_holders()) return RunPhase::kWaitingForWorkers;
  if (!steps.started()) return RunPhase::kLoading;
  return steps.open_round() != nullptr ? RunPhase::kStepping : RunPhase::kIdle;
}

v1::Outcome OutcomeOf(const absl::Status& error) {
  return ClassOf(error) == ErrorClass::kJob ? v1::OUTCOME_BAD_INPUT : v1::OUTCOME_FAILED;
}

}  // namespace

Run::Run(const Setup& setup, absl::Time wall_time)
    : job_(setup.job),
      run_id_(setup.run_id),
      timeouts_(spec().faults()),
      linger_(setup.linger),
      clock_(wall_time),
      members_(WorldSize(spec().parallel()), setup.membership, clock_.now()),
      steps_(spec(), setup.tensor_names, setup.read_step, setup.state, wall_time),
      checkpoints_(job_, run_id_, setup.checkpoint_root, setup.checkpoints, setup.state),
      recovery_(spec().faults().max_restarts(), setup.state),
      requests_(setup.state),
      events_(spec(), clock_, members_, steps_, setup.state),
      generation_(members_.world_size()),
      detector_(members_, clock_, timeouts_.heartbeat),
      last_progress_(clock_.now()),
      outbox_(members_),
      stored_membership_(setup.membership),
      stored_checkpoints_(setup.checkpoints) {
  effects_.writes.job = job_;
  if (setup.state.has_finish()) finish_ = setup.state.finish();
  if (setup.adopted) {
    steps_.Adopt(*setup.adopted);
    checkpoints_.Adopt(*setup.adopted, effects_);
    recovery_.Begin(v1::CAUSE_RESUME);
    events_.Add(v1::Event::KIND_CHECKPOINT_ADOPTED,
                "adopted " + checkpoints_.FolderOf(setup.adopted->name()));
  }
  for (const std::string& change : setup.job_changes)
    events_.Add(v1::Event::KIND_JOB_CHANGED, change);

  // Workers learn the job only from an assignment, so a changed job needs a new generation.
  const bool job_changed = !setup.job_changes.empty();
  if (job_changed || setup.new_workers) members_.EndGeneration();
  phase_ = RestorePhase(finish_.has_value(), members_, steps_);

  if (phase_ == RunPhase::kWaitingForWorkers && members_.generation() > 0 &&
      recovery_.cause() == v1::CAUSE_NONE)
    recovery_.Begin(job_changed ? v1::CAUSE_JOB_CHANGED : v1::CAUSE_RESUME);
  if (requests_.pause && phase_ != RunPhase::kEnded)
    events_.AddNotice("the run is paused, until `lockstep resume`");
}

Effects Run::Advance() {
  // The order lets one batch go as far as it can. Failures come first, so that no round is settled
  // in a generation that is over. A round is settled before a drain or a stop looks for idle ranks,
  // and ranks are filled and loaded before they get an order. Any call may end the run.
  const auto live = [this] { return phase_ != RunPhase::kEnded && !exit_; };
  if (live()) DetectFailures();
  if (live()) SettleRound();
  if (live()) FinishDrain();
  if (live()) StopIfRequested();
  if (live()) FillRanks();
  if (live()) FinishLoading();
  if (live()) OrderIdleRanks();
  if (live()) EnforceStepTimeout();
  if (phase_ == RunPhase::kEnded && !exit_) ExitOnceWorkersKnow();

  Writes& writes = effects_.writes;
  SaveTo(assembled_);
  if (stored_state_.Changed(assembled_)) writes.state = assembled_;
  if (stored_membership_.Changed(members_.stored())) writes.membership = members_.stored();
  if (stored_checkpoints_.Changed(checkpoints_.committed()))
    writes.checkpoints = checkpoints_.committed();
  events_.MoveTo(effects_);
  outbox_.MoveTo(effects_);
  return std::exchange(effects_, {});
}

void Run::SaveTo(v1::RunState& state) const {
  state.Clear();
  steps_.SaveTo(state);
  checkpoints_.SaveTo(state);
  recovery_.SaveTo(state);
  requests_.SaveTo(state);
  events_.SaveTo(state);
  if (finish_) *state.mutable_finish() = *finish_;
}

// Transitions -------------------------------------------------------------------------------------

// Begins a generation, from the newest whole checkpoint.
void Run::BecomeLoading() {
  CHECK(phase_ == RunPhase::kWaitingForWorkers);
  const absl::StatusOr<std::optional<v1::Checkpoint>> load = checkpoints_.ChooseToLoad();
  absl::Status status = load.status();
  if (status.ok()) {
    checkpoints_.BeginGeneration(*load);
    status = steps_.BeginGeneration(*load);
  }
  if (!status.ok()) return BecomeEnded(OutcomeOf(status), std::string(status.message()));

  phase_ = RunPhase::kLoading;
  last_progress_ = clock_.now();
  members_.BeginGeneration(*load);
  for (const Member* holder : members_.holders()) SendAssignment(*holder);
}

// The ranks have loaded their state, or a round has been settled.
void Run::BecomeIdle() {
  CHECK(phase_ == RunPhase::kLoading || phase_ == RunPhase::kStepping);
  CHECK(steps_.started() && steps_.open_round() == nullptr);
  phase_ = RunPhase::kIdle;
  last_progress_ = clock_.now();
}

// The step log has opened a round.
void Run::BecomeStepping() {
  CHECK(phase_ == RunPhase::kIdle && steps_.open_round() != nullptr);
  phase_ = RunPhase::kStepping;
  last_progress_ = clock_.now();
}

// Ends the generation. Its connected holders are dismissed, and may get a rank in the next one.
void Run::BecomeWaitingForWorkers(v1::Cause cause) {
  CHECK(phase_ == RunPhase::kLoading || ranks_have_state());
  for (const Member* holder : members_.holders()) {
    if (!holder->stream)
      events_.AddWorkerLost(*holder, cause == v1::CAUSE_DRAIN ? cause : v1::CAUSE_WORKER_LOST,
                            "is gone");
  }
  outbox_.ToHolders().mutable_dismissal();
  // Ranks that were still loading belong to a recovery whose cause stands, or to the run's start.
  if (ranks_have_state()) recovery_.Begin(cause);

  phase_ = RunPhase::kWaitingForWorkers;
  last_progress_ = clock_.now();
  members_.EndGeneration();
  checkpoints_.EndGeneration();
  detector_.EndGeneration();
  generation_ = GenerationState(members_.world_size());
  rendezvous_ = {};
}

// One failure may give two reasons to end. The first stands.
void Run::BecomeEnded(v1::Outcome outcome, const std::string& message) {
  if (phase_ == RunPhase::kEnded) return;
  phase_ = RunPhase::kEnded;
  last_progress_ = clock_.now();
  finish_.emplace().set_outcome(outcome);
  finish_->set_message(message);
  recovery_.ResetFailures();
  if (outcome == v1::OUTCOME_DONE) requests_.pause = requests_.stop = false;
  events_.Add(v1::Event::KIND_END, message);
  *outbox_.ToEveryone().mutable_finish() = *finish_;
  // The next coordinator tries a failed run again, and must not wait for workers that have exited.
  if (outcome == v1::OUTCOME_FAILED || outcome == v1::OUTCOME_BAD_INPUT) members_.EndGeneration();
}

// Workers join and leave --------------------------------------------------------------------------

void Run::OnMessage(StreamId stream, const v1::WorkerMessage& message) {
  if (exit_) return;
  if (message.has_join()) return OnJoin(stream, message.join(), message.generation());
  const Member* member = members_.FindByStream(stream);
  if (member == nullptr) return outbox_.HangUp(stream);
  members_.MarkHeard(*member, clock_.now());
  const bool from_holder = member->rank && message.generation() == members_.generation();
  if (message.has_heartbeat()) {
    if (from_holder) members_.SetProgress(*member, message.heartbeat());
    outbox_.To(stream).mutable_heartbeat();
    return;
  }
  if (phase_ == RunPhase::kEnded) return;
  if (message.has_leaving()) return OnLeaving(*member);
  if (from_holder) return OnHolderMessage(*member, message);

  // The message belongs to a generation that is over. But a faulty process stays faulty, and a
  // voter waits for an answer.
  if (message.has_failure() && message.failure().kind() == v1::Failure::KIND_OWN)
    return OnFailure(*member, message.failure());
  if (message.has_vote()) {
    outbox_.RefuseVote(stream, message.generation(), message.vote(),
                       "this worker holds no rank in this generation");
  }
}

// `generation` is the last one for which the worker has received an assignment.
void Run::OnJoin(StreamId stream, const v1::Join& join, uint64_t generation) {
  if (members_.FindByStream(stream) != nullptr) return;
  if (const std::string why = members_.ReasonToRefuse(join, run_id_); !why.empty())
    return outbox_.TellToExit(stream, "the coordinator refused this worker: " + why);
  if (std::max(join.job_version(), 1) < VersionOf(job_)) {
    const std::string why =
        "its release is too old for this job's model family or schedule. Give the workers the "
        "coordinator's release";
    events_.AddNotice(absl::StrCat("refused a worker on ", absl::CEscape(join.host()), ": ", why));
    return outbox_.TellToExit(stream, "the coordinator refused this worker: " + why);
  }
  const Member* known = members_.FindByIncarnation(join.incarnation());
  if (known != nullptr && known->stream) {
    // Of two streams of one worker, the one that it opened later stays.
    if (join.attempt() < known->identity.attempt()) return outbox_.HangUp(stream);
    outbox_.HangUp(*known->stream);
  }

  const Member& member = members_.Attach(stream, join, clock_.now());
  if (phase_ == RunPhase::kEnded) {
    *outbox_.To(stream).mutable_finish() = *finish_;
    return;
  }
  *outbox_.To(stream).mutable_welcome()->mutable_faults() = spec().faults();
  if (known == nullptr)
    *events_.Add(v1::Event::KIND_JOIN, member.Name() + " joined").mutable_worker() = join;
  // While it had no stream, the worker may have missed its dismissal or its assignment.
  if (!member.rank) {
    outbox_.To(stream).mutable_dismissal();
  } else if (generation != members_.generation()) {
    SendAssignment(member);
  }
}

void Run::OnStreamClosed(StreamId stream) {
  const Member* member = members_.FindByStream(stream);
  if (member == nullptr || exit_) return;
  if (member->rank) {
    // After the end, a stream closes because its worker has been sent the outcome.
    if (phase_ == RunPhase::kEnded) members_.MarkLeaving(*member);
    return members_.Detach(*member, clock_.now());
  }
  if (phase_ != RunPhase::kEnded) events_.AddWorkerLost(*member, v1::CAUSE_WORKER_LOST, "is gone");
  members_.Remove(*member);
}

void Run::FillRanks() {
  if (phase_ == RunPhase::kWaitingForWorkers && members_.CanFillRanks()) BecomeLoading();
}

void Run::SendAssignment(const Member& holder) {
  v1::Assignment& assignment = *outbox_.To(*holder.stream).mutable_assignment();
  *assignment.mutable_job() = job_;
  assignment.set_run_id(run_id_);
  assignment.set_rank(*holder.rank);
  assignment.set_local_rank(holder.identity.local_rank());
  assignment.set_local_workers(members_.RanksOnHostOf(holder));
  assignment.set_arm_bit_flips(!events_.HasHappened(v1::Event::KIND_AUDIT_FAILED));
  // Until the run has a step to repeat, the ranks are free to choose anew.
  if (steps_.head().decision().step() > 0 || steps_.steps_ever_decided() > 0)
    *assignment.mutable_gpu_choices() = steps_.gpu_choices();
  if (members_.loaded().name().empty()) return;
  assignment.set_checkpoint(checkpoints_.FolderOf(members_.loaded().name()));
  assignment.set_checkpoint_step(members_.loaded().step());
}

void Run::FinishLoading() {
  if (phase_ != RunPhase::kLoading || !generation_.all_ready()) return;
  const v1::Ready& ready = generation_.ready_of_rank_zero();
  steps_.MarkStarted(ready);
  events_.AddRanksReady(ready.device(), recovery_.Finish());
  BecomeIdle();
}

// Steps -------------------------------------------------------------------------------------------

// Any of these messages may be a repeat, from a worker that has reconnected.
void Run::OnHolderMessage(const Member& holder, const v1::WorkerMessage& message) {
  const StreamId stream = *holder.stream;
  switch (message.kind_case()) {
    case v1::WorkerMessage::kPublish:
      if (std::vector<StreamId> waiting = rendezvous_.Publish(message.publish()); !waiting.empty())
        *outbox_.To(std::move(waiting)).mutable_entry() = message.publish();
      return;
    case v1::WorkerMessage::kLookup:
      if (const v1::RendezvousEntry* entry = rendezvous_.LookUp(message.lookup().key(), stream))
        *outbox_.To(stream).mutable_entry() = *entry;
      return;
    case v1::WorkerMessage::kReady:
      if (message.ready().round() != steps_.last_decision().round()) return;
      generation_.AddReady(*holder.rank, message.ready());
      if (const v1::Order* order = steps_.last_order())
        *outbox_.To(stream).mutable_order() = *order;
      return;
    case v1::WorkerMessage::kVote:
      return OnVote(holder, message.vote());
    case v1::WorkerMessage::kShard:
      if (const auto failed = checkpoints_.AddShard(
              *holder.rank, message.shard(), members_.generation(), steps_.gpu_choices(), effects_))
        OnManifestWritten(failed->name, failed->status);
      return;
    case v1::WorkerMessage::kFailure:
      return OnFailure(holder, message.failure());
    default:
      return Evict(holder, v1::CAUSE_WORKER_FAILED, "sent a message that has no place here");
  }
}

Hold Run::hold() const {
  if (steps_.all_steps_done()) return Hold::kAllStepsDone;
  if (drain_deadline_) return Hold::kDrain;
  if (requests_.stop) return Hold::kStopRequested;
  return requests_.pause ? Hold::kPauseRequested : Hold::kNone;
}

// Gives idle ranks a checkpoint to write or a round to compute, or ends a run that is complete.
void Run::OrderIdleRanks() {
  if (phase_ != RunPhase::kIdle) return;
  if (hold() == Hold::kAllStepsDone && position_saved())
    return BecomeEnded(v1::OUTCOME_DONE, DescribeCompletion(spec(), steps_.head()));
  if (!generation_.all_ready()) return;
  if (NeedsCheckpoint() && checkpoints_.MayRetry(clock_.now())) {
    *outbox_.ToHolders().mutable_order() = steps_.OrderCheckpoint(BeginCheckpoint());
  } else if (hold() == Hold::kNone) {
    *outbox_.ToHolders().mutable_order() = steps_.OrderNextRound(clock_.wall_time());
    BecomeStepping();
  }
}

void Run::OnVote(const Member& holder, const v1::Vote& vote) {
  const v1::Decision& last = steps_.last_decision();
  if (vote.round() > 0 && vote.round() <= last.round()) {
    // The round is settled. A worker that missed the decision gets the same one again.
    if (vote.round() == last.round()) *outbox_.To(*holder.stream).mutable_decision() = last;
    return;
  }
  if (const std::string why = ReasonToRefuseVote(vote, steps_.open_round()); !why.empty())
    return outbox_.RefuseVote(*holder.stream, members_.generation(), vote, why);
  if (generation_.AddVote(*holder.rank, vote))
    members_.SetComputeSeconds(holder, vote.compute_seconds());
}

void Run::SettleRound() {
  if (phase_ != RunPhase::kStepping || !generation_.all_voted()) return;
  const std::vector<v1::Vote> votes = generation_.TakeVotes();
  const int64_t before = steps_.position();

  // In an audit, votes carry checksums of the weights that several ranks have copies of.
  if (const std::string copies = DescribeDifferingCopies(votes, steps_.tensor_names());
      !copies.empty()) {
    const std::string what = absl::StrCat("the audit of step ", before + 1, " failed: ", copies);
    events_.Add(v1::Event::KIND_AUDIT_FAILED, what, v1::CAUSE_AUDIT_FAILED).set_step(before + 1);
    BecomeWaitingForWorkers(v1::CAUSE_AUDIT_FAILED);
    return CountFailure(what);
  }

  const absl::StatusOr<Verdict> verdict = steps_.Settle(votes, clock_.wall_time(), effects_.writes);
  if (!verdict.ok())
    return BecomeEnded(OutcomeOf(verdict.status()), std::string(verdict.status().message()));
  BecomeIdle();
  events_.AddVerdict(*verdict);
  recovery_.ForgiveHosts();
  checkpoints_.ForgetFailure();
  if (const auto* decided = std::get_if<StepDecided>(&*verdict); decided && decided->first_time)
    recovery_.ResetFailures();
  if (const auto* mismatch = std::get_if<ReplayMismatched>(&*verdict))
    checkpoints_.Supersede(mismatch->step, effects_);
  if (steps_.diverged())
    return BecomeEnded(v1::OUTCOME_DIVERGED, DescribeDivergence(spec(), steps_.head()));

  // Catch-up passes over recorded skips, so the position may have jumped a multiple of the period.
  const int64_t period = spec().checkpoint().every_steps();
  const bool planned = period > 0 && steps_.position() / period > before / period;
  if (planned || NeedsCheckpoint()) steps_.AttachCheckpoint(BeginCheckpoint());
  if (hold() == Hold::kNone) {
    steps_.AttachNextRound();
    BecomeStepping();
  }
  *outbox_.ToHolders().mutable_decision() = steps_.last_decision();
  events_.AdviseOnSkip(steps_.last_decision());
}

// Checkpoints -------------------------------------------------------------------------------------

// Returns whether a checkpoint is needed apart from those that `checkpoint.every_steps` plans.
bool Run::NeedsCheckpoint() const {
  return (hold() != Hold::kNone || requests_.checkpoint) && !position_saved() &&
         !checkpoints_.IsWriting(steps_.position());
}

v1::CheckpointOrder Run::BeginCheckpoint() {
  requests_.checkpoint = false;
  return checkpoints_.Begin(steps_.at(), members_.generation(), effects_);
}

// A shard that could not be written also ends here, as an error.
void Run::OnManifestWritten(const std::string& name, const absl::Status& result) {
  const v1::Checkpoint* pending = checkpoints_.FindPending(name);
  if (pending == nullptr || exit_) return;
  const int64_t step = pending->step();
  if (result.ok()) {
    checkpoints_.Commit(name, clock_.wall_time(), effects_);
    recovery_.ResetFailures();
    const std::string what =
        absl::StrCat("checkpoint of step ", step, " in ", checkpoints_.FolderOf(name));
    return events_.Add(v1::Event::KIND_CHECKPOINT, what).set_step(step);
  }
  checkpoints_.Abandon(name, effects_);
  std::string what = absl::StrCat("the checkpoint of step ", step, " failed: ", result.message());
  if (phase_ == RunPhase::kIdle && step == steps_.position())
    checkpoints_.BackOff(what, clock_.now());
  what += step == spec().steps() ? ". It will be tried again." : ". Training goes on.";
  events_.Add(v1::Event::KIND_CHECKPOINT_FAILED, what).set_step(step);
}

// Failures ----------------------------------------------------------------------------------------

void Run::OnFailure(const Member& member, const v1::Failure& failure) {
  const std::string message = absl::StrCat(member.Name(), ": ", failure.message());
  switch (failure.kind()) {
    case v1::Failure::KIND_BAD_INPUT:
      return BecomeEnded(v1::OUTCOME_BAD_INPUT, message);
    case v1::Failure::KIND_PEER_LOST:
      return detector_.ReportLostPeer(message);
    case v1::Failure::KIND_HOST:
      return detector_.ReportBadHost(*member.rank, failure.message());
    case v1::Failure::KIND_DAMAGED_CHECKPOINT: {
      const v1::Checkpoint& loaded = members_.loaded();
      checkpoints_.MarkDamaged(loaded.name(), failure.message());
      const std::string what = absl::StrCat("cannot use the checkpoint of step ", loaded.step(),
                                            ": ", failure.message());
      events_.Add(v1::Event::KIND_CHECKPOINT_DAMAGED, what).set_step(loaded.step());
      return BecomeWaitingForWorkers(v1::CAUSE_RESUME);
    }
    default:
      return Evict(member, v1::CAUSE_WORKER_FAILED, "failed: " + failure.message());
  }
}

void Run::DetectFailures() {
  if (members_.TakeAllRejoined() && ranks_have_state())
    events_.AddRecovery(v1::CAUSE_COORDINATOR_RESTART, 0, "every worker is back");
  if (!detector_.TakeCheckDue()) return;

  if (const std::optional<Absence> absence = detector_.FindHolderToReplace(idle_and_saved())) {
    const std::string what = absence->holder->Name() + " is gone";
    BecomeWaitingForWorkers(absence->drained ? v1::CAUSE_DRAIN : v1::CAUSE_WORKER_LOST);
    if (!absence->drained) CountFailure(what);
  }
  // An eviction may remove other members too, so a second silent one waits for the next check.
  if (const Member* silent = detector_.FindSilentMember()) {
    if (!silent->stream) return Evict(*silent, v1::CAUSE_WORKER_LOST, "is gone");
    return Evict(*silent, v1::CAUSE_WORKER_HUNG,
                 absl::StrCat("has been silent for ", absl::FormatDuration(timeouts_.heartbeat),
                              " (faults.heartbeat_timeout)"));
  }

  const std::optional<BrokenCollective> broken = detector_.FindUnexplainedCollective();
  if (!broken) return;
  if (!broken->rank_on_bad_host) {
    events_.Add(v1::Event::KIND_LOSS, broken->message, v1::CAUSE_COLLECTIVE_FAILED);
    BecomeWaitingForWorkers(v1::CAUSE_COLLECTIVE_FAILED);
    return CountFailure(broken->message);
  }
  const Member blamed = *members_.holders()[*broken->rank_on_bad_host];
  Evict(blamed, v1::CAUSE_WORKER_FAILED, "failed: " + broken->message);
  if (recovery_.BlameHost(blamed.identity.host())) return;
  // Hosts that have trained before may recover by themselves, so a restart is then worth trying.
  BecomeEnded(steps_.steps_ever_decided() == 0 ? v1::OUTCOME_BAD_INPUT : v1::OUTCOME_FAILED,
              absl::StrCat("gave up, since a new worker did not help: ", blamed.Name(), ": ",
                           broken->message));
}

void Run::EnforceStepTimeout() {
  const bool no_ranks = phase_ == RunPhase::kWaitingForWorkers;
  const bool ranks_wait = phase_ == RunPhase::kIdle && generation_.all_ready();
  const std::optional<int> writer = ranks_wait ? checkpoints_.RankStillWriting() : std::nullopt;
  // A pause may last for any time, unless a rank still owes an answer or a shard.
  if (requests_.pause && (no_ranks || (ranks_wait && !writer))) last_progress_ = clock_.now();
  if (clock_.now() - last_progress_ <= timeouts_.step) return;

  const std::string limit = absl::FormatDuration(timeouts_.step) + " (faults.step_timeout)";
  if (no_ranks) {
    BecomeEnded(v1::OUTCOME_FAILED,
                absl::StrCat("only ", members_.CountAvailable(), " of ", members_.world_size(),
                             " workers joined in ", limit));
  } else if (ranks_wait && !checkpoints_.last_failure().empty()) {
    BecomeEnded(v1::OUTCOME_FAILED,
                absl::StrCat("gave up after ", limit, ": ", checkpoints_.last_failure()));
  } else {
    Evict(detector_.FindFurthestBehind(generation_, phase_, writer), v1::CAUSE_WORKER_HUNG,
          "is furthest behind after no progress in " + limit);
  }
}

void Run::Evict(const Member& member, v1::Cause cause, const std::string& how) {
  const std::string what = absl::StrCat(member.Name(), " ", how);
  const uint64_t incarnation = member.identity.incarnation();
  const bool held_a_rank = member.rank.has_value();
  // The loss of an absent holder is recorded when its generation ends.
  if (member.stream) {
    events_.AddWorkerLost(member, cause, how);
    outbox_.TellToExit(*member.stream, "the coordinator has fenced this worker: it " + how);
  }
  if (held_a_rank) BecomeWaitingForWorkers(cause);
  members_.Fence(incarnation);
  if (held_a_rank) CountFailure(what);
}

void Run::CountFailure(const std::string& what) {
  if (recovery_.CountFailure()) return;
  BecomeEnded(v1::OUTCOME_FAILED,
              absl::StrCat("gave up after ", spec().faults().max_restarts(),
                           " restarts with no progress (faults.max_restarts): ", what));
}

// Drains and exits --------------------------------------------------------------------------------

void Run::OnStopSignal() {
  signalled_ = true;
  BeginDrain();
}

// A worker was signalled to stop. A holder stays for a drain, and a standby may go at once.
void Run::OnLeaving(const Member& member) {
  members_.MarkLeaving(member);
  if (member.rank) return BeginDrain();
  events_.AddWorkerLost(member, v1::CAUSE_DRAIN, "stopped by a signal");
  outbox_.TellToExit(*member.stream, "stopped by a signal");
  members_.Remove(member);
}

void Run::BeginDrain() {
  if (!drain_deadline_) drain_deadline_ = clock_.now() + timeouts_.grace_period;
}

// Lets the signalled processes exit once the state is saved, or can no longer be.
void Run::FinishDrain() {
  if (!drain_deadline_) return;
  if (ranks_have_state() && clock_.now() < *drain_deadline_) {
    if (phase_ == RunPhase::kStepping) return;
    // A run whose last step is saved is about to end as done, which is the better exit.
    const bool saved = position_saved() && !steps_.all_steps_done();
    if (!saved && checkpoints_.last_failure().empty()) return;
  }
  drain_deadline_.reset();
  // Ranks that are still loading have nothing that their checkpoint lacks.
  const bool saved =
      (phase_ == RunPhase::kLoading || phase_ == RunPhase::kIdle) && position_saved();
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
  for (const Member* leaver : leavers) members_.Remove(*leaver);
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
      break;
    case v1::CommandRequest::KIND_CHECKPOINT:
      if (!ranks_have_state())
        return PassingError("no ranks hold the run's state just now, so there is nothing to save");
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

// Ranks that have the run's state save it first. Without such ranks the run stops at once, since
// the record has all that they would redo. A run that has decided its last step completes instead.
void Run::StopIfRequested() {
  if (!requests_.stop) return;
  const bool can_stop = ranks_have_state() ? idle_and_saved() && !steps_.all_steps_done()
                                           : steps_.head().decision().step() < spec().steps();
  if (!can_stop) return;
  const std::string saved =
      ranks_have_state() ? absl::StrCat("step ", steps_.position(), " saved") : "no new checkpoint";
  BecomeEnded(v1::OUTCOME_DONE, absl::StrCat("stopped by an operator, with ", saved,
                                             ". Start the run again to go on."));
}

v1::RunStatus Run::Status() const {
  v1::RunState state;
  SaveTo(state);
  v1::RunStatus status = StoredStatus(run_id_, spec(), state);
  status.set_unix_micros(absl::ToUnixMicros(clock_.wall_time()));
  status.set_generation(members_.generation());
  status.set_workers_connected(members_.connected());
  if (phase_ == RunPhase::kEnded) return status;
  status.set_state(StateForOperators());
  status.set_checkpoint_under_way(requests_.checkpoint || checkpoints_.any_pending());
  AddRankStatuses(members_, generation_, phase_, clock_.now(), status);
  return status;
}

// Operators see the phase together with the hold and any absent holders.
v1::State Run::StateForOperators() const {
  const bool waiting = phase_ == RunPhase::kWaitingForWorkers || members_.absent() > 0;
  const bool loading = phase_ == RunPhase::kLoading;
  if (requests_.pause && (waiting || loading || idle_and_saved())) return v1::STATE_PAUSED;
  if (waiting) return v1::STATE_WAITING;
  if (loading) return v1::STATE_LOADING;
  if (hold() != Hold::kNone) return v1::STATE_SAVING;
  return steps_.catching_up() ? v1::STATE_CATCHING_UP : v1::STATE_TRAINING;
}

}  // namespace lockstep
