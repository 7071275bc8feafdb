#include "coordinator/run.h"

#include <algorithm>
#include <tuple>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "coordinator/decide.h"
#include "job/checkpoint.h"
#include "job/job_file.h"
#include "job/layout.h"

namespace lockstep {
namespace {

constexpr absl::Duration kWaitForCause = absl::Seconds(2);

std::string Whereabouts(const Member& member) {
  const std::string phase = v1::Phase_Name(member.progress.phase());
  return absl::StrCat(absl::AsciiStrToLower(phase.substr(phase.find('_') + 1)), " at step ",
                      member.progress.step());
}

}  // namespace

Run::Run(Setup setup, absl::Time now)
    : setup_(std::move(setup)),
      scaler_(spec().loss_scale(), spec().precision()),
      roster_(WorldSize(spec().parallel())),
      last_(BeforeFirstStep(scaler_)),
      wall_time_(now),
      now_(now),
      last_progress_(now) {}

void Run::Tick(absl::Time now) {
  now_ += std::min(now - std::exchange(wall_time_, now), kLongestTick);
  if (finish_) return;
  const absl::Duration silence = ToDuration(spec().faults().heartbeat_timeout());
  for (const StreamId stream : roster_.ranks()) {
    const Member& member = *roster_.Find(stream);
    if (now_ - member.last_heard > silence) {
      return Lose(member, absl::StrCat("has been silent for ", absl::FormatDuration(silence),
                                       " (faults.heartbeat_timeout)"));
    }
  }
  if (symptom_ && now_ >= symptom_->first) return End(v1::OUTCOME_FAILED, symptom_->second);
  if (now_ - last_progress_ > ToDuration(spec().faults().step_timeout()))
    End(v1::OUTCOME_FAILED, DescribeDelay());
}

void Run::OnMessage(StreamId stream, const v1::WorkerMessage& message) {
  if (finish_) {
    if (message.has_join()) *SendTo({stream}).mutable_finish() = *finish_;
    return;
  }
  Member* member = roster_.Find(stream);
  if (member == nullptr) {
    return message.has_join() ? OnJoin(stream, message.join())
                              : Refuse(stream, "sent a message before it joined");
  }
  member->last_heard = now_;
  if (message.has_heartbeat()) {
    member->progress = message.heartbeat();
    SendTo({stream}).mutable_heartbeat();
    return;
  }
  if (!member->rank || message.generation() != generation_)
    return Refuse(stream, "is not of this generation");
  switch (message.kind_case()) {
    case v1::WorkerMessage::kPublish:
      return OnPublish(message.publish());
    case v1::WorkerMessage::kLookup:
      return OnLookup(stream, message.lookup().key());
    case v1::WorkerMessage::kReady:
      return OnReady(*member, message.ready());
    case v1::WorkerMessage::kVote:
      return OnVote(*member, message.vote());
    case v1::WorkerMessage::kShardWritten:
      return OnShard(*member, message.shard_written());
    case v1::WorkerMessage::kFailure:
      return OnFailure(*member, message.failure());
    default:
      return Refuse(stream, "sent a message that has no place here");
  }
}

void Run::OnStreamClosed(StreamId stream) {
  if (const Member* member = roster_.Find(stream)) Lose(*member, "is gone");
}

void Run::OnJoin(StreamId stream, const v1::Join& join) {
  roster_.Add(stream, join, now_);
  if (!roster_.AssignRanks()) return;
  last_progress_ = now_;
  for (const StreamId ranked : roster_.ranks()) {
    Member& member = *roster_.Find(ranked);
    member.last_heard = now_;  // Only with the job does it learn how often to send heartbeats.
    v1::Assignment& assignment = *SendTo({ranked}).mutable_assignment();
    *assignment.mutable_job() = setup_.job;
    assignment.set_run_id(setup_.run_id);
    assignment.set_generation(generation_);
    assignment.set_rank(*member.rank);
    assignment.set_local_rank(member.local_rank);
    assignment.set_local_workers(member.local_workers);
  }
}

void Run::OnPublish(const v1::RendezvousEntry& entry) {
  rendezvous_[entry.key()] = entry;
  if (auto waiting = lookups_.extract(entry.key()))
    *SendTo(std::move(waiting.mapped())).mutable_entry() = entry;
}

void Run::OnLookup(StreamId stream, const std::string& key) {
  if (rendezvous_.contains(key)) {
    *SendTo({stream}).mutable_entry() = rendezvous_[key];
  } else {
    lookups_[key].push_back(stream);
  }
}

void Run::OnReady(const Member& member, const v1::Ready& ready) {
  if (!ready_.insert(*member.rank).second || std::ssize(ready_) < roster_.world_size()) return;
  Announce(absl::StrCat(ready_.size(), ready_.size() == 1 ? " worker" : " workers", " ready on ",
                        ready.device()));
  last_progress_ = now_;
  last_decision_ = wall_time_;
  v1::StepOrder& order = *SendTo(roster_.ranks()).mutable_start();
  order.set_step(last_.decision().step() + 1);
  order.set_loss_scale(last_.scaler().scale());
}

void Run::OnVote(const Member& member, const v1::Vote& vote) {
  if (vote.step() > 0 &&
      vote.step() == last_.decision().step()) {  // A repeat gets the same answer.
    *SendTo({member.stream}).mutable_decision() = last_.decision();
    return;
  }
  if (std::ssize(ready_) < roster_.world_size() || vote.step() != last_.decision().step() + 1 ||
      vote.step() > spec().steps() || vote.loss_scale() != last_.scaler().scale() ||
      vote.squared_norm() < 0 || vote.tokens() < 0) {
    return Refuse(member.stream, absl::StrCat("sent a malformed vote on step ", vote.step()));
  }
  votes_.emplace(*member.rank, vote);
  if (std::ssize(votes_) == roster_.world_size()) DecideStep();
}

void Run::DecideStep() {
  std::vector<v1::Vote> votes;
  for (auto& [rank, vote] : std::exchange(votes_, {})) votes.push_back(std::move(vote));
  last_ = Decide(spec(), scaler_, last_, votes);
  last_.set_seconds(absl::ToDoubleSeconds(wall_time_ - std::exchange(last_decision_, wall_time_)));
  last_progress_ = now_;

  const int64_t step = last_.decision().step();
  const int64_t period = spec().checkpoint().every_steps();
  const bool diverged = scaler_.Diverged(last_.scaler());
  if (!diverged && step < spec().steps()) {
    v1::StepOrder& next = *last_.mutable_decision()->mutable_next();
    next.set_step(step + 1);
    next.set_loss_scale(last_.scaler().scale());
  }
  if (!diverged && (step == spec().steps() || (period > 0 && step % period == 0)))
    OrderCheckpoint(last_);

  effects_.emplace_back(effect::StoreStep{last_});
  *SendTo(roster_.ranks()).mutable_decision() = last_.decision();
  if (last_.decision().reason() == v1::SKIP_REASON_NONFINITE_LOSS &&
      spec().precision() == v1::PRECISION_FP16 && !diverged &&
      !std::exchange(suggested_bf16_, true)) {
    Announce(
        absl::StrCat("the forward pass of step ", step,
                     " overflowed, which no loss scale cures. If it goes on, try precision bf16."));
  }
  if (diverged) End(v1::OUTCOME_DIVERGED, DescribeDivergence());
}

void Run::OrderCheckpoint(v1::StepRecord& step) {
  v1::Decision& decision = *step.mutable_decision();
  effect::CommitCheckpoint& commit = checkpoints_[decision.step()].commit;
  commit.folder = absl::StrCat(setup_.checkpoint_root, "/",
                               CheckpointFolderName(decision.step(), setup_.run_id, generation_));
  commit.manifest.set_run_id(setup_.run_id);
  commit.manifest.set_generation(generation_);
  commit.manifest.set_step(decision.step());
  commit.manifest.set_adam_count(decision.adam_count());
  *commit.manifest.mutable_scaler() = step.scaler();
  *commit.manifest.mutable_job() = setup_.job;
  decision.mutable_checkpoint()->set_folder(commit.folder);
}

void Run::OnShard(const Member& member, const v1::Shard& shard) {
  const auto found = checkpoints_.find(shard.step());
  if (found == checkpoints_.end())
    return Refuse(member.stream, "wrote a shard that was not ordered");
  found->second.shards[*member.rank] = shard;
  if (std::ssize(found->second.shards) < roster_.world_size()) return;

  PendingCheckpoint checkpoint = std::move(checkpoints_.extract(found).mapped());
  for (const auto& [rank, written] : checkpoint.shards) {
    if (!written.error().empty()) {
      effects_.emplace_back(effect::DiscardCheckpoint{checkpoint.commit.folder});
      return OnCheckpointCommitted(
          shard.step(), absl::UnavailableError(absl::StrCat("rank ", rank, ": ", written.error())));
    }
    *checkpoint.commit.manifest.add_shards() = written;
  }
  effects_.emplace_back(std::move(checkpoint.commit));
}

void Run::OnCheckpointCommitted(int64_t step, const absl::Status& result) {
  const std::string failure =
      absl::StrCat("the checkpoint of step ", step, " failed: ", result.message());
  if (step < spec().steps()) {
    if (!result.ok()) Announce(failure + ". Training goes on.");
  } else if (result.ok()) {
    End(v1::OUTCOME_DONE,
        absl::StrCat("done: ", step, " steps, ", step - last_.decision().adam_count(), " skipped"));
  } else {
    End(v1::OUTCOME_FAILED, failure);
  }
}

void Run::OnFailure(const Member& member, const v1::Failure& failure) {
  const std::string message = absl::StrCat(member.Name(), ": ", failure.message());
  if (!failure.peer_lost())
    return End(failure.bad_input() ? v1::OUTCOME_BAD_INPUT : v1::OUTCOME_FAILED, message);
  if (!symptom_) symptom_.emplace(now_ + kWaitForCause, message);
}

void Run::Lose(const Member& member, const std::string& how) {
  if (member.rank)
    End(v1::OUTCOME_FAILED,
        absl::StrCat(member.Name(), " ", how, ", last seen ", Whereabouts(member)));
  roster_.Remove(member.stream);
}

void Run::Refuse(StreamId stream, const std::string& why) {
  v1::Finish& finish = *SendTo({stream}).mutable_finish();
  finish.set_outcome(v1::OUTCOME_FAILED);
  finish.set_message("the coordinator refused this worker: it " + why);
  if (const Member* member = roster_.Find(stream)) Lose(*member, why);
}

void Run::End(v1::Outcome outcome, const std::string& message) {
  if (finish_) return;
  finish_.emplace();
  finish_->set_outcome(outcome);
  finish_->set_message(message);
  effects_.emplace_back(effect::StoreOutcome{*finish_});
  *SendTo(roster_.Everyone()).mutable_finish() = *finish_;
}

std::string Run::DescribeDelay() const {
  const std::string limit = absl::StrCat(
      absl::FormatDuration(ToDuration(spec().faults().step_timeout())), " (faults.step_timeout)");
  if (roster_.ranks().empty()) {
    return absl::StrCat("only ", roster_.connected(), " of ", roster_.world_size(),
                        " workers joined in ", limit);
  }
  const Member* slowest = &roster_.OfRank(0);
  const auto progress = [](const Member& member) {
    return std::tuple(member.progress.step(), member.progress.phase(),
                      member.progress.collectives());
  };
  for (int rank = 1; rank < roster_.world_size(); ++rank) {
    if (progress(roster_.OfRank(rank)) < progress(*slowest)) slowest = &roster_.OfRank(rank);
  }
  return absl::StrCat("no progress in ", limit, ". Furthest behind is ", slowest->Name(), ", ",
                      Whereabouts(*slowest));
}

std::string Run::DescribeDivergence() const {
  const bool fp16 = spec().precision() == v1::PRECISION_FP16;
  return absl::StrCat("diverged at step ", last_.decision().step(), ": ",
                      last_.scaler().stuck_skips(),
                      " steps in a row were skipped at a loss scale of ", last_.scaler().scale(),
                      ", which cannot fall. The last was ", DescribeSkip(last_),
                      fp16 ? ". Try precision bf16, or a lower optimizer.lr."
                           : ". Try a lower optimizer.lr, and check the weights.");
}

v1::CoordinatorMessage& Run::SendTo(std::vector<StreamId> streams) {
  return std::get<effect::Send>(effects_.emplace_back(effect::Send{std::move(streams)})).message;
}

}  // namespace lockstep
