// One generation's work: the rendezvous, orders, votes and checkpoints.
#include <algorithm>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "coordinator/core/decide.h"
#include "coordinator/core/names.h"
#include "coordinator/core/run.h"
#include "job/job_file.h"

namespace lockstep {
namespace {

constexpr absl::Duration kLongestRetryPause = absl::Seconds(30);

}  // namespace

void Run::OnPublish(const v1::RendezvousEntry& entry) {
  heard_.entries[entry.key()] = entry;
  if (auto waiting = heard_.lookups.extract(entry.key()))
    *SendTo(std::move(waiting.mapped())).mutable_entry() = entry;
}

void Run::OnLookup(StreamId stream, const std::string& key) {
  if (heard_.entries.contains(key)) {
    *SendTo({stream}).mutable_entry() = heard_.entries[key];
  } else {
    heard_.lookups[key].push_back(stream);
  }
}

void Run::OnReady(const Member& holder, const v1::Ready& ready) {
  if (ready.round() != cursor().decision().round()) return;
  heard_.ready.insert(*holder.rank);
  if (holder.rank == 0) heard_.first_ready = ready;
  if (cursor().has_order()) *SendTo({*holder.stream}).mutable_order() = cursor().order();
}

void Run::OnVote(Member& holder, const v1::Vote& vote) {
  const int64_t settled = cursor().decision().round();
  if (vote.round() > 0 && vote.round() <= settled) {  // A repeat gets the same answer.
    if (vote.round() == settled) *SendTo({*holder.stream}).mutable_decision() = cursor().decision();
    return;
  }
  if (const std::string fault = FaultIn(vote, course_.open()); !fault.empty())
    return Refuse(*holder.stream, roster_.generation(), vote, fault);
  if (heard_.votes.emplace(*holder.rank, vote).second)
    holder.compute_seconds = vote.compute_seconds();
}

void Run::Refuse(StreamId stream, uint64_t generation, const v1::Vote& vote,
                 const std::string& why) {
  v1::CoordinatorMessage& message = SendTo({stream});
  message.set_generation(generation);
  message.mutable_refusal()->set_round(vote.round());
  message.mutable_refusal()->set_message("the coordinator refused a vote: " + why);
}

void Run::SettleStep() {
  if (std::ssize(heard_.votes) < roster_.world_size()) return;
  std::vector<v1::Vote> votes;
  for (auto& [rank, vote] : std::exchange(heard_.votes, {})) votes.push_back(std::move(vote));
  const int64_t before = course_.position();
  if (const std::string differing = DescribeDifferingCopies(votes, course_.tensors());
      !differing.empty()) {
    const std::string what = absl::StrCat("the audit of step ", before + 1, " failed: ", differing);
    Note(v1::Event::KIND_AUDIT_FAILED, what, v1::CAUSE_AUDIT_FAILED).set_step(before + 1);
    EndGeneration(v1::CAUSE_AUDIT_FAILED);
    return CountFailure(what);
  }
  const int64_t recorded = state_.head().decision().step();
  const double seconds = absl::ToDoubleSeconds(wall_time_ - std::exchange(last_order_, wall_time_));
  const absl::StatusOr<Course::Verdict> verdict = course_.Settle(votes, seconds, effects_.writes);
  if (!verdict.ok()) return End(verdict.status());
  state_changed_ = true;
  last_progress_ = now_;
  blamed_hosts_.clear();
  if (cursor().has_gpu_choices()) *state_.mutable_gpu_choices() = cursor().gpu_choices();
  heard_.ready.clear();
  heard_.checkpoint_failure.clear();
  if (cursor().decision().apply()) {
    state_.mutable_totals()->set_applied_step(cursor().decision().step());
    state_.mutable_totals()->set_applied_unix_micros(absl::ToUnixMicros(wall_time_));
  }

  if (*verdict == Course::Verdict::kMismatch) {
    catalog_.Supersede(before + 1, effects_);
    Note(v1::Event::KIND_MISMATCH,
         absl::StrCat("step ", before + 1,
                      " did not repeat its recorded loss and norm, as is usual ",
                      IsDeterministic(spec()) ? "on other hardware or in another layout"
                                              : "with deterministic: false",
                      ". Steps ", before + 1, " to ", recorded,
                      " are superseded, and computed anew with the newest loss scale."))
        .set_step(before + 1);
  } else if (*verdict == Course::Verdict::kValidated) {
    Note(v1::Event::KIND_VALIDATION,
         absl::StrFormat("validation loss %.4f after step %d, over %d tokens",
                         state_.validation().loss(), before, state_.validation().tokens()));
    if (state_.validation().tokens() == 0)
      effects_.notices.emplace_back("those batches of data.validation have no supervised token");
  } else if (*verdict == Course::Verdict::kRedone && !course_.catching_up()) {
    Note(v1::Event::KIND_CAUGHT_UP,
         absl::StrCat("caught up with step ", recorded, ", and every vote matched the record"));
  }
  if (course_.diverged()) return End(v1::OUTCOME_DIVERGED, DescribeDivergence());

  v1::Decision& decision = *state_.mutable_cursor()->mutable_decision();
  const int64_t period = spec().checkpoint().every_steps();
  if ((period > 0 && course_.position() / period > before / period) || NeedsCheckpoint())
    *decision.mutable_checkpoint() = OrderCheckpoint();
  if (MayGoOn()) *decision.mutable_next() = course_.Next();
  *SendTo(roster_.StreamsOfHolders()).mutable_decision() = decision;

  if (decision.reason() == v1::SKIP_REASON_NONFINITE_LOSS &&
      spec().precision() == v1::PRECISION_FP16 && !std::exchange(suggested_bf16_, true)) {
    effects_.notices.push_back(
        absl::StrCat("the forward pass of step ", decision.step(),
                     " overflowed, which no loss scale cures. If it goes on, try precision bf16."));
  }
}

bool Run::NeedsCheckpoint() const {
  return (!MayGoOn() || state_.checkpoint_wanted()) && !Saved() &&
         !catalog_.IsWriting(course_.position());
}

v1::CheckpointOrder Run::OrderCheckpoint() {
  state_.clear_checkpoint_wanted();
  return catalog_.Order(roster_.generation(), effects_);
}

void Run::OrderIdleRanks() {
  if (!roster_.active() || course_.open() != nullptr) return;
  const bool all_ready = std::ssize(heard_.ready) == roster_.world_size();
  if (all_ready && !cursor().started()) NoteStart();
  if (cursor().started() && course_.at_end() && Saved()) {
    const v1::Decision& last = state_.head().decision();
    return End(v1::OUTCOME_DONE, spec().steps() == 0
                                     ? "done"
                                     : absl::StrCat("done: ", last.step(), " steps, ",
                                                    last.step() - last.adam_count(), " skipped"));
  }
  const bool checkpoint = NeedsCheckpoint() && now_ >= heard_.retry_checkpoint_at;
  if (!all_ready || !(checkpoint || MayGoOn())) return;

  v1::Order& order = *state_.mutable_cursor()->mutable_order();
  order.set_round(cursor().decision().round());
  if (checkpoint) {
    *order.mutable_checkpoint() = OrderCheckpoint();
  } else {
    *order.mutable_next() = course_.Next();
    last_progress_ = now_;
    last_order_ = wall_time_;
  }
  state_changed_ = true;
  *SendTo(roster_.StreamsOfHolders()).mutable_order() = order;
}

void Run::NoteStart() {
  state_.mutable_cursor()->set_started(true);
  state_.clear_last_loss();
  if (heard_.first_ready.has_gpu_choices())
    *state_.mutable_cursor()->mutable_gpu_choices() = heard_.first_ready.gpu_choices();
  last_progress_ = now_;
  const int workers = roster_.world_size();
  const std::string ready = absl::StrCat(workers, workers == 1 ? " worker" : " workers",
                                         " ready on ", heard_.first_ready.device());
  if (state_.recovering() == v1::CAUSE_NONE) {
    Note(v1::Event::KIND_START, ready);
    return;
  }
  const int64_t loaded = roster_.loaded().step();
  NoteRecovery(state_.recovering(), course_.updates_behind(),
               absl::StrCat(ready, ", from ",
                            loaded > 0 ? absl::StrCat("the checkpoint of step ", loaded)
                                       : "the initial weights"));
  state_.clear_recovering();
}

void Run::NoteRecovery(v1::Cause cause, int64_t steps_redone, const std::string& how) {
  ++(*state_.mutable_totals()->mutable_recoveries())[cause];
  Note(
      v1::Event::KIND_RECOVERY,
      absl::StrFormat("going on after %s: %s, with %d steps to redo. The loss scale stays at %.10g",
                      NameOf(cause), how, steps_redone, state_.head().scaler().scale()),
      cause)
      .set_steps_redone(steps_redone);
}

void Run::OnShard(const Member& holder, const v1::ShardReport& report) {
  if (const auto failed = catalog_.OnReport(*holder.rank, report, roster_.generation(), effects_))
    OnManifestWritten(failed->first, failed->second);
}

void Run::OnManifestWritten(const std::string& name, const absl::Status& result) {
  const v1::Checkpoint* pending = catalog_.Pending(name);
  if (pending == nullptr || exit_) return;
  const int64_t step = pending->step();
  if (result.ok()) {
    catalog_.Commit(name, effects_);
    state_.clear_failures();
    state_.mutable_totals()->set_checkpoint_step(step);
    state_.mutable_totals()->set_checkpoint_unix_micros(absl::ToUnixMicros(wall_time_));
    Note(v1::Event::KIND_CHECKPOINT,
         absl::StrCat("checkpoint of step ", step, " in ", catalog_.FolderOf(name)))
        .set_step(step);
    return;
  }
  catalog_.Abandon(name, effects_);
  const std::string failure =
      absl::StrCat("the checkpoint of step ", step, " failed: ", result.message());
  const bool needed = step == course_.position() && course_.open() == nullptr;
  if (needed) {
    heard_.checkpoint_failure = failure;
    heard_.retry_checkpoint_at = now_ + heard_.retry_pause;
    heard_.retry_pause = std::min(2 * heard_.retry_pause, kLongestRetryPause);
  }
  Note(v1::Event::KIND_CHECKPOINT_FAILED,
       failure + (step == spec().steps() ? ". It will be tried again." : ". Training goes on."))
      .set_step(step);
}

std::string Run::DescribeDivergence() const {
  const v1::StepRecord& last = state_.head();
  const bool fp16 = spec().precision() == v1::PRECISION_FP16;
  return absl::StrCat("diverged at step ", last.decision().step(), ": ",
                      last.scaler().stuck_skips(),
                      " steps in a row were skipped at a loss scale of ", last.scaler().scale(),
                      ", which cannot fall. The last was ", DescribeSkip(last),
                      fp16 ? ". Try precision bf16, or a lower optimizer.lr."
                           : ". Try a lower optimizer.lr, and check the weights.");
}

}  // namespace lockstep
