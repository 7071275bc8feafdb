#include "coordinator/core/run.h"

#include <algorithm>
#include <ranges>
#include <utility>

#include "absl/log/check.h"
#include "absl/strings/str_cat.h"
#include "base/error.h"
#include "base/status_macros.h"
#include "base/text.h"
#include "coordinator/core/decide.h"
#include "coordinator/core/endings.h"
#include "job/job_spec.h"
#include "job/layout.h"

namespace lockstep {
namespace {

// The record has no field for the phase. This is the one place where it is derived.
RunPhase RestorePhase(bool ended, const Membership& members, const StepLog& steps) {
  if (ended) return RunPhase::kEnded;
  if (!members.has_holders()) return RunPhase::kWaitingForWorkers;
  if (!steps.started()) return RunPhase::kLoading;
  return steps.open_round() != nullptr ? RunPhase::kStepping : RunPhase::kIdle;
}

absl::Time LastCommitOr(absl::Time otherwise, const v1::RunState& state) {
  const int64_t micros = state.totals().checkpoint_unix_micros();
  return micros == 0 ? otherwise : std::min(absl::FromUnixMicros(micros), otherwise);
}

v1::ResolvedJob WithGuard(v1::ResolvedJob job) {
  AddMissingGuard(*job.mutable_spec());
  return job;
}

}  // namespace

Run::Run(const Setup& setup, absl::Time wall_time)
    : job_(WithGuard(setup.job)),
      run_id_(setup.run_id),
      run_dir_(setup.run_dir),
      storage_mark_(setup.storage_mark),
      timeouts_(spec().faults()),
      linger_(setup.linger),
      one_host_(setup.one_host),
      clock_(wall_time),
      members_(spec().parallel(), setup.membership, clock_.now()),
      steps_(job_, setup.tensor_names, setup.read_step, setup.state, wall_time),
      guard_(job_, members_, steps_, setup.state),
      checkpoints_(job_, run_id_, setup.checkpoint_root, setup.checkpoints, setup.state),
      recovery_(spec().faults().max_restarts(), setup.state),
      requests_(setup.state),
      events_(spec(), clock_, members_, steps_, setup.state),
      survivors_(members_, steps_, clock_, timeouts_.heartbeat, setup.state),
      time_(setup.state, setup.new_workers, timeouts_.step, wall_time),
      generation_(members_.world_size()),
      detector_(members_, clock_, timeouts_.heartbeat),
      outbox_(members_),
      update_norms_(PartsOfState(spec().parallel())),
      schedule_(spec(), LastCommitOr(wall_time, setup.state)),
      hosts_(members_, spec().faults().max_restarts(), setup.hosts,
             one_host_ ? absl::ZeroDuration() : 2 * timeouts_.heartbeat),
      partitions_(members_, clock_, outbox_, timeouts_.heartbeat),
      storage_open_(setup.storage_open),
      job_has_run_(steps_.steps_ever_decided() > 0 && setup.job_changes.empty()),
      waiting_since_(clock_.now()),
      too_few_until_(clock_.now()),
      last_progress_(clock_.now()),
      stored_membership_(setup.membership),
      stored_checkpoints_(setup.checkpoints) {
  if (!setup.job_is_stored) effects_.writes.job = job_;
  if (setup.state.has_finish()) finish_ = setup.state.finish();
  if (setup.adopted) {
    steps_.Adopt(*setup.adopted);
    checkpoints_.Adopt(*setup.adopted, effects_);
    recovery_.Begin(v1::CAUSE_RESUME);
    events_.Add(v1::Event::KIND_CHECKPOINT_ADOPTED,
                "adopted " + checkpoints_.FolderOf(setup.adopted->name()));
  }
  const bool shortened = !setup.lost_steps.empty();
  if (shortened) events_.Add(v1::Event::KIND_RECORD_SHORTENED, setup.lost_steps);
  for (const std::string& change : setup.job_changes)
    events_.Add(v1::Event::KIND_JOB_CHANGED, change);

  // Workers learn the job only from an assignment, so a changed job needs a new generation. So
  // do ranks that are ahead of the record.
  const bool job_changed = !setup.job_changes.empty();
  if (job_changed || shortened) guard_.Reset();
  if (job_changed || shortened || setup.new_workers) {
    members_.EndGeneration();
    survivors_.Distrust(setup.new_workers ? ""
                        : job_changed     ? "the job has changed"
                                          : "the record has lost steps");
  }
  if (job_has_run_ && !one_host_) hosts_.TrustFormerHosts();
  phase_ = RestorePhase(finish_.has_value(), members_, steps_);
  // Workers do not repeat the reports of a rescue, so this coordinator begins its own.
  if (phase_ == RunPhase::kWaitingForWorkers) checkpoints_.CutShort();

  if (phase_ == RunPhase::kWaitingForWorkers && members_.generation() > 0 &&
      recovery_.cause() == v1::CAUSE_NONE)
    recovery_.Begin(job_changed ? v1::CAUSE_JOB_CHANGED : v1::CAUSE_RESUME);
  if (members_.has_holders() && phase_ != RunPhase::kEnded) WarnOfSplitGroups();
  if (requests_.pause && phase_ != RunPhase::kEnded)
    events_.AddNotice("the run is paused, until `lockstep resume`");
}

Effects Run::Advance() {
  // The order lets one batch go as far as it can. Failures come first, so that no round is settled
  // in a generation that is over. A round is settled before a drain or a stop looks for idle ranks,
  // and ranks are filled and loaded before they get an order. An intervention comes before the
  // round, so that a rollback never meets a row of the same batch. Any call may end the run.
  const auto live = [this] { return phase_ != RunPhase::kEnded && !exit_; };
  if (live()) DetectFailures();
  if (live()) Intervene();
  if (live()) SettleRound();
  if (live()) CompareCopies();
  if (live()) Rescue();
  if (live()) FinishDrain();
  if (live()) StopIfRequested();
  if (live()) AskForCheckups();
  if (live()) FillRanks();
  if (live()) FinishLoading();
  if (live()) OrderIdleRanks();
  if (live()) FinishGivingUp();
  if (live()) EnforceStepTimeout();
  if (phase_ == RunPhase::kEnded && !exit_) ExitOnceWorkersKnow();
  if (phase_ != RunPhase::kEnded) time_.SwitchTo(UseOfTime(), clock_.wall_time());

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
  guard_.SaveTo(state);
  checkpoints_.SaveTo(state);
  recovery_.SaveTo(state);
  requests_.SaveTo(state);
  events_.SaveTo(state);
  survivors_.SaveTo(state);
  time_.SaveTo(state);
  if (finish_) *state.mutable_finish() = *finish_;
}

v1::RunState Run::State() const {
  v1::RunState state;
  SaveTo(state);
  return state;
}

// Transitions -------------------------------------------------------------------------------------

// Begins a generation, which loads the newest whole checkpoint unless `opening` has a healing.
void Run::BecomeLoading(Opening opening) {
  CHECK(phase_ == RunPhase::kWaitingForWorkers);
  if (opening.healing) {
    opening.state = survivors_.state();
    opening.healing->set_step(steps_.position());
    checkpoints_.BeginHealedGeneration();
    steps_.BeginHealedGeneration();
  } else if (const absl::Status status = PrepareToLoad(opening); !status.ok()) {
    return EndOnError(status);
  }

  phase_ = RunPhase::kLoading;
  last_progress_ = clock_.now();
  hosts_.OnRanksFilled();
  partitions_.Reset();
  placement_deadline_.reset();
  members_.BeginGeneration(opening);
  WarnOfSplitGroups();
  generation_ = GenerationState(members_.world_size());
  for (const Member* holder : members_.holders()) SendAssignment(*holder);
}

absl::Status Run::PrepareToLoad(Opening& opening) {
  const absl::StatusOr<std::optional<v1::Checkpoint>> chosen = checkpoints_.ChooseToLoad();
  if (!chosen.ok() && HasJustRolledBack()) {
    return BadInput(chosen.status().message(),
                    " Those from after the rollback's step are still in ",
                    checkpoints_.FolderOf(""), ", and `lockstep export` takes such a folder.");
  }
  ASSIGN_OR_RETURN(opening.checkpoint, chosen);
  opening.state.set_lineage(members_.generation() + 1);
  opening.state.set_updates(opening.checkpoint ? opening.checkpoint->adam_count() : 0);
  survivors_.Distrust(opening.why_not_healed);
  update_norms_.Forget();
  checkpoints_.BeginGeneration(opening.checkpoint);
  return steps_.BeginGeneration(opening.checkpoint);
}

// The ranks have loaded their state, or a round has been settled.
void Run::BecomeIdle() {
  CHECK(phase_ == RunPhase::kLoading || phase_ == RunPhase::kStepping);
  CHECK(steps_.started() && steps_.open_round() == nullptr);
  phase_ = RunPhase::kIdle;
  partitions_.Reset();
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
  Dismiss(StreamsOf(members_.holders()));
  // Ranks that were still loading belong to a recovery whose cause stands, or to the run's start.
  if (ranks_have_state() || recovery_.cause() == v1::CAUSE_RESIZE) recovery_.Begin(cause);

  phase_ = RunPhase::kWaitingForWorkers;
  waiting_since_ = too_few_until_ = last_progress_ = clock_.now();
  survivors_.AwaitHolders();
  members_.EndGeneration();
  if (job_has_run_) hosts_.TrustFormerHosts();
  checkpoints_.EndGeneration();
  detector_.EndGeneration();
  partitions_.EndGeneration();
  hosts_.ForgetFailedCheckpoints();
  generation_ = GenerationState(members_.world_size());
  rendezvous_ = {};
}

// One failure may give two reasons to end. The first stands.
void Run::BecomeEnded(v1::Outcome outcome, const std::string& message) {
  if (phase_ == RunPhase::kEnded) return;
  phase_ = RunPhase::kEnded;
  last_progress_ = clock_.now();
  finish_.emplace().set_outcome(outcome);
  finish_->set_message(Printable(message));
  recovery_.ResetFailures();
  survivors_.Distrust("");
  time_.Close(clock_.wall_time());
  if (outcome == v1::OUTCOME_DONE) requests_.pause = requests_.stop = false;
  events_.Add(v1::Event::KIND_END, message);
  *outbox_.ToEveryone().mutable_finish() = *finish_;
  // The next coordinator tries a failed run again, and must not wait for workers that have exited.
  if (outcome == v1::OUTCOME_FAILED || outcome == v1::OUTCOME_BAD_INPUT) members_.EndGeneration();
}

void Run::EndOnError(const absl::Status& error) {
  BecomeEnded(ClassOf(error) == ErrorClass::kJob ? v1::OUTCOME_BAD_INPUT : v1::OUTCOME_FAILED,
              std::string(error.message()));
}

// Messages from workers ---------------------------------------------------------------------------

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
  if (message.has_leaving()) return OnLeaving(*member, message.leaving().patient());
  if (message.has_checkup()) return OnCheckup(*member, message.checkup());
  if (message.has_holding()) return OnHolding(*member, message.holding());
  if (message.has_rescued()) return OnRescued(*member, message.rescued());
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
      OnUpdateSize(Position::OfRank(*holder.rank, members_.layout()), message.shard().update());
      return OnShard({*holder.rank, members_.world_size()}, message.shard());
    case v1::WorkerMessage::kSurvey:
      return partitions_.AddResult(holder, message.survey());
    case v1::WorkerMessage::kFailure:
      return OnFailure(holder, message.failure());
    default:
      return Evict(holder, v1::CAUSE_WORKER_FAILED, "sent a message that has no place here");
  }
}

Hold Run::hold() const {
  const bool intervention = !requests_.interventions.empty() && !guard_.inquiring();
  if (steps_.all_steps_done() && !intervention) return Hold::kAllStepsDone;
  if (drain_deadline_) return Hold::kDrain;
  if (requests_.stop) return Hold::kStopRequested;
  if (requests_.pause) return Hold::kPauseRequested;
  // The next divergence may come at once, and must find this state saved.
  if (steps_.position() == guard_.rolled_back_to() && !position_saved() &&
      checkpoints_.last_failure().empty())
    return Hold::kRolledBack;
  if (intervention) return Hold::kIntervention;
  return ResizeIsDue() ? Hold::kResize : Hold::kNone;
}

// Gives idle ranks a checkpoint to write or a round to compute. Or else ends a run that is
// complete, or a generation that is to be resized.
void Run::OrderIdleRanks() {
  // A rescue of the last step completes the run as well.
  const bool rescued = phase_ == RunPhase::kWaitingForWorkers && survivors_.trusted();
  if ((phase_ == RunPhase::kIdle || rescued) && hold() == Hold::kAllStepsDone && position_saved())
    return Complete();
  if (phase_ != RunPhase::kIdle || !generation_.all_ready()) return;
  if (NeedsCheckpoint() && checkpoints_.MayRetry(clock_.now())) {
    *outbox_.ToHolders().mutable_order() = steps_.OrderCheckpoint(BeginCheckpoint());
  } else if (hold() == Hold::kNone) {
    *outbox_.ToHolders().mutable_order() = steps_.OrderRound(NextRound(), clock_.wall_time());
    BecomeStepping();
  } else if (hold() == Hold::kResize && !RejectCpuAmongGpus()) {
    BecomeWaitingForWorkers(v1::CAUSE_RESIZE);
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
  if (!generation_.AddVote(*holder.rank, vote)) return;
  members_.SetComputeSeconds(holder, vote.compute_seconds());
  OnUpdateSize(Position::OfRank(*holder.rank, members_.layout()), vote.update());
}

void Run::OnUpdateSize(const Position& reporter, const v1::UpdateSize& size) {
  if (size.adam_count() == 0 || size.adam_count() != steps_.at().decision().adam_count()) return;
  const std::optional<double> norm = update_norms_.Add(reporter.part(), size);
  if (!norm) return;
  effects_.writes.update_norm = {.step = steps_.applied_step(), .norm = *norm};
  guard_.OnUpdateMeasured(steps_.applied_step(), *norm);
}

void Run::SettleRound() {
  if (phase_ != RunPhase::kStepping || !generation_.all_voted()) return;
  const std::vector<v1::Vote> votes = generation_.TakeVotes();
  const int64_t before = steps_.position();

  // In an audit, votes carry checksums of the weights that several ranks have copies of.
  if (const std::string copies = DescribeDifferingCopies(votes, steps_.tensor_names());
      !copies.empty()) {
    const std::string what = absl::StrCat("the audit of step ", before + 1, " failed: ", copies);
    FailAudit(what);
    BecomeWaitingForWorkers(v1::CAUSE_AUDIT_FAILED);
    return CountFailure(what);
  }

  const v1::StepOrder round = *steps_.open_round();
  const double saving = std::ranges::max(votes | std::views::transform(&v1::Vote::saving_seconds));
  const bool redone = steps_.catching_up() || round.purpose() != v1::StepOrder::PURPOSE_FIRST;
  time_.BookRound(redone ? v1::TIME_USE_REDOING : v1::TIME_USE_TRAINING, absl::Seconds(saving),
                  clock_.wall_time());
  const absl::StatusOr<Ruling> ruling =
      steps_.open_round_is_new_step() ? guard_.Review(votes) : Ruling();
  if (!ruling.ok()) return EndOnError(ruling.status());
  const absl::StatusOr<Verdict> verdict = steps_.Settle(
      votes, ruling->row, members_.layout().data(), clock_.wall_time(), effects_.writes);
  if (!verdict.ok()) return EndOnError(verdict.status());
  BecomeIdle();
  events_.AddVerdict(*verdict);
  recovery_.ForgiveHosts();
  members_.ClearHolders();
  job_has_run_ = true;
  checkpoints_.ForgetFailure();
  if (const auto* decided = std::get_if<StepDecided>(&*verdict); decided && decided->first_time)
    recovery_.ResetFailures();
  if (const auto* mismatch = std::get_if<ReplayMismatched>(&*verdict)) {
    checkpoints_.Supersede(mismatch->step, effects_);
    guard_.Reset();
  }
  if (!CarryOut(*ruling, round)) return;
  if (ruling->row && steps_.diverged()) {
    return BecomeEnded(v1::OUTCOME_DIVERGED,
                       DescribeDivergence(spec(), steps_, run_dir_) + AdviseGoingBack());
  }

  if (round.validate() && spec().checkpoint().keep_best() > 0)
    checkpoints_.Trim(StepsToRetain(), effects_);
  const bool planned =
      schedule_.IsDue(before, steps_.position(), checkpoints_.any_pending(), clock_.wall_time());
  if (planned || NeedsCheckpoint() || IsAmongBest()) steps_.AttachCheckpoint(BeginCheckpoint());
  if (hold() == Hold::kNone) {
    steps_.AttachRound(NextRound());
    BecomeStepping();
  }
  *outbox_.ToHolders().mutable_decision() = steps_.last_decision();
  events_.AdviseOnSkip(steps_.last_decision());
}

}  // namespace lockstep
