#include "coordinator/core/checkpoint_tracker.h"

#include <algorithm>
#include <ranges>
#include <set>
#include <utility>

#include "absl/strings/match.h"
#include "base/error.h"
#include "checkpoint/names.h"
#include "job/file_digest.h"

namespace lockstep {
namespace {

constexpr absl::Duration kLongestRetryPause = absl::Seconds(30);

}  // namespace

CheckpointTracker::CheckpointTracker(const v1::ResolvedJob& job, std::string run_id,
                                     std::string root, v1::CheckpointList committed,
                                     const v1::RunState& stored)
    : job_(Abridged(job)),
      run_id_(std::move(run_id)),
      root_(std::move(root)),
      committed_(std::move(committed)),
      pending_(stored.cursor().pending().begin(), stored.cursor().pending().end()),
      last_ordered_(stored.cursor().last_ordered()),
      saved_step_(stored.cursor().saved_step()),
      last_commit_step_(stored.totals().checkpoint_step()),
      last_commit_unix_micros_(stored.totals().checkpoint_unix_micros()) {}

void CheckpointTracker::SaveTo(v1::RunState& state) const {
  v1::Cursor& cursor = *state.mutable_cursor();
  cursor.mutable_pending()->Assign(pending_.begin(), pending_.end());
  if (last_ordered_.number() > 0) *cursor.mutable_last_ordered() = last_ordered_;
  cursor.set_saved_step(saved_step_);
  state.mutable_totals()->set_checkpoint_step(last_commit_step_);
  state.mutable_totals()->set_checkpoint_unix_micros(last_commit_unix_micros_);
}

void CheckpointTracker::Adopt(const v1::Checkpoint& checkpoint, Effects& effects) {
  AddToCommitted(checkpoint, {}, effects);
}

void CheckpointTracker::SetJob(const v1::ResolvedJob& job) { job_ = Abridged(job); }

std::vector<int64_t> CheckpointTracker::WholeSteps(std::optional<int64_t> more) const {
  std::set<int64_t> steps;
  if (more) steps.insert(*more);
  for (const v1::Checkpoint& checkpoint : committed_.checkpoints()) {
    if (!damage_.contains(checkpoint.name())) steps.insert(checkpoint.step());
  }
  return {steps.begin(), steps.end()};
}

absl::StatusOr<std::optional<v1::Checkpoint>> CheckpointTracker::ChooseToLoad() const {
  if (committed_.checkpoints().empty()) return std::nullopt;
  for (const v1::Checkpoint& checkpoint : std::views::reverse(committed_.checkpoints())) {
    if (!damage_.contains(checkpoint.name())) return checkpoint;
  }
  return BadInput(
      "every checkpoint is damaged, and the run will not start again from step 1. "
      "Restore one from a copy, or use a new --run-dir. The newest: ",
      damage_.at(committed_.checkpoints().rbegin()->name()));
}

bool CheckpointTracker::HasWholeBefore(int64_t step) const {
  return std::ranges::any_of(committed_.checkpoints(), [&](const v1::Checkpoint& one) {
    return one.step() < step && !damage_.contains(one.name());
  });
}

bool CheckpointTracker::Dispute(const std::string& name, const std::string& why) {
  const bool has_another = std::ranges::any_of(committed_.checkpoints(), [&](const auto& other) {
    return other.name() != name && !damage_.contains(other.name());
  });
  if (disputed_.insert(name).second || !has_another) return false;
  MarkDamaged(name, why);
  return true;
}

void CheckpointTracker::BeginGeneration(const std::optional<v1::Checkpoint>& loaded) {
  BeginHealedGeneration();
  owed_ = false;
  saved_step_ = loaded ? loaded->step() : 0;
}

void CheckpointTracker::BeginHealedGeneration() {
  EndGeneration();  // A rescue may be under way.
  last_ordered_.Clear();
}

void CheckpointTracker::EndGeneration() {
  CutShort();
  retry_ = {};
}

void CheckpointTracker::CutShort() {
  owed_ |= any_pending();
  for (const v1::Checkpoint& checkpoint : pending_) unfinished_.push_back(checkpoint.name());
  pending_.clear();
}

v1::CheckpointOrder CheckpointTracker::Begin(const v1::StepRecord& at, uint64_t generation) {
  const int64_t step = at.decision().step();
  const int64_t number = last_ordered_.number() + 1;
  // A second try gets a folder of its own, since the first one's may still be being deleted.
  const std::string suffix = last_ordered_.step() == step ? absl::StrCat("-", number) : "";
  last_ordered_.set_number(number);
  last_ordered_.set_name(CheckpointFolderName(step, run_id_, generation) + suffix);
  last_ordered_.set_step(step);
  last_ordered_.set_batch(at.batch());
  last_ordered_.set_adam_count(at.decision().adam_count());
  *last_ordered_.mutable_scaler() = at.scaler();
  pending_.push_back(last_ordered_);
  owed_ = false;

  v1::CheckpointOrder order;
  order.set_folder(FolderOf(last_ordered_.name()));
  order.set_number(number);
  return order;
}

std::optional<CheckpointTracker::Failure> CheckpointTracker::AddShard(
    Axis writer, const v1::ShardReport& report, uint64_t generation,
    const v1::GpuChoices& gpu_choices, Effects& effects) {
  const auto checkpoint = std::ranges::find(pending_, report.number(), &v1::Checkpoint::number);
  if (checkpoint == pending_.end()) return std::nullopt;
  std::map<int, v1::ShardReport>& reports = reports_[checkpoint->name()];
  if (!reports.emplace(writer.index, report).second || std::ssize(reports) < writer.size)
    return std::nullopt;

  v1::Manifest manifest;
  for (const auto& [rank, shard] : reports) {
    if (!shard.has_written())
      return Failure{checkpoint->name(), PassingError("rank ", rank, ": ", shard.error()), reports};
    *manifest.add_shards() = shard.written();
  }
  manifest.set_run_id(run_id_);
  manifest.set_generation(generation);
  manifest.set_step(checkpoint->step());
  manifest.set_batch(checkpoint->batch());
  manifest.set_adam_count(checkpoint->adam_count());
  *manifest.mutable_scaler() = checkpoint->scaler();
  if (gpu_choices.micro() > 0) *manifest.mutable_gpu_choices() = gpu_choices;
  *manifest.mutable_job() = job_;
  effects.manifests.push_back({checkpoint->name(), std::move(manifest)});
  return std::nullopt;
}

CheckpointTracker::Failure CheckpointTracker::FailureOfCommit(const std::string& name,
                                                              const absl::Status& error) const {
  Failure failure = {name, error, reports_.at(name)};
  for (v1::ShardReport& report : std::views::values(failure.reports)) {
    if (ClassOf(error) == ErrorClass::kHost &&
        absl::StrContains(error.message(), report.written().file()))
      report.set_error(error.message());
  }
  return failure;
}

void CheckpointTracker::Commit(const std::string& name, absl::Time wall_time,
                               const std::set<int64_t>& retained, Effects& effects) {
  const auto found = std::ranges::find(pending_, name, &v1::Checkpoint::name);
  const v1::Checkpoint checkpoint = std::move(*found);
  // Older pending checkpoints go too. A rank repeats only its last report to a new coordinator, so
  // they might stay pending for ever.
  pending_.erase(pending_.begin(), found + 1);
  last_commit_step_ = checkpoint.step();
  last_commit_unix_micros_ = absl::ToUnixMicros(wall_time);
  AddToCommitted(checkpoint, retained, effects);
}

void CheckpointTracker::Trim(const std::set<int64_t>& retained, Effects& effects) {
  const auto newest =
      std::ranges::find(committed_.checkpoints(), saved_step_, &v1::Checkpoint::step);
  if (newest != committed_.checkpoints().end()) AddToCommitted(*newest, retained, effects);
}

void CheckpointTracker::Abandon(const std::string& name, Effects& effects) {
  unfinished_.push_back(name);
  pending_.erase(std::ranges::find(pending_, name, &v1::Checkpoint::name));
  PruneOthers(effects);
}

void CheckpointTracker::Supersede(int64_t step, Effects& effects) {
  const auto& all = committed_.checkpoints();
  ReplaceCommitted({all.begin(), std::ranges::lower_bound(all, step, {}, &v1::Checkpoint::step)},
                   effects);
  Unlist(step);
}

void CheckpointTracker::Unlist(int64_t step) {
  auto& kept = *committed_.mutable_checkpoints();
  kept.erase(std::ranges::lower_bound(kept, step, {}, &v1::Checkpoint::step), kept.end());
  if (last_commit_step_ >= step) last_commit_step_ = kept.empty() ? 0 : kept.rbegin()->step();
}

void CheckpointTracker::PruneUnlisted(uint64_t generation, Effects& effects) {
  PruneOthers(effects);
  effects.prune->spare_from = {generation, 0};
}

void CheckpointTracker::BackOff(std::string failure, absl::Time now) {
  retry_.failure = std::move(failure);
  retry_.not_before = now + retry_.pause;
  retry_.pause = std::min(2 * retry_.pause, kLongestRetryPause);
}

const v1::Checkpoint* CheckpointTracker::FindPending(const std::string& name) const {
  const auto found = std::ranges::find(pending_, name, &v1::Checkpoint::name);
  return found == pending_.end() ? nullptr : &*found;
}

bool CheckpointTracker::IsWriting(int64_t step) const {
  return last_ordered_.step() == step && newest_is_pending();
}

std::optional<int> CheckpointTracker::RankStillWriting(int ranks) const {
  if (!newest_is_pending()) return std::nullopt;
  const auto found = reports_.find(last_ordered_.name());
  for (int rank = 0; rank < ranks; ++rank) {
    if (found == reports_.end() || !found->second.contains(rank)) return rank;
  }
  return std::nullopt;
}

// Keeps the newest `checkpoint.keep` whole checkpoints. Any that are newer than `added` are
// damaged, or the ranks would have loaded them. Those stay until catch-up reaches their step, and
// do not count towards `keep`.
void CheckpointTracker::AddToCommitted(const v1::Checkpoint& added,
                                       const std::set<int64_t>& retained, Effects& effects) {
  std::vector<v1::Checkpoint> kept = {added};
  int room = job_.spec().checkpoint().keep() - 1;
  for (const v1::Checkpoint& other : std::views::reverse(committed_.checkpoints())) {
    const bool whole_and_older = other.step() < added.step() && !damage_.contains(other.name());
    const bool wanted = whole_and_older && (room-- > 0 || retained.contains(other.step()));
    if (other.step() > added.step() || wanted) kept.push_back(other);
  }
  std::ranges::sort(kept, {}, &v1::Checkpoint::step);
  saved_step_ = added.step();
  ReplaceCommitted(kept, effects);
}

void CheckpointTracker::ReplaceCommitted(const std::vector<v1::Checkpoint>& kept,
                                         Effects& effects) {
  const v1::CheckpointList before = committed_;
  committed_.mutable_checkpoints()->Assign(kept.begin(), kept.end());
  PruneOthers(effects);
  for (const v1::Checkpoint& checkpoint : before.checkpoints()) {
    if (!effects.prune->keep.contains(checkpoint.name()))
      effects.prune->drop.push_back(checkpoint.name());
  }
}

// Asks for the deletion of every folder that is neither committed nor pending.
void CheckpointTracker::PruneOthers(Effects& effects) {
  std::erase_if(reports_, [&](const auto& entry) { return FindPending(entry.first) == nullptr; });
  if (!effects.prune) effects.prune.emplace();
  std::set<std::string>& keep = effects.prune->keep;
  keep.clear();
  for (const v1::Checkpoint& checkpoint : committed_.checkpoints()) keep.insert(checkpoint.name());
  for (const v1::Checkpoint& checkpoint : pending_) keep.insert(checkpoint.name());
  std::ranges::move(std::exchange(unfinished_, {}), std::back_inserter(effects.prune->drop));
  const CheckpointLabel newest =
      ParseCheckpointFolderName(last_ordered_.name()).value_or(CheckpointLabel());
  effects.prune->spare_from = {newest.generation, newest.step};
}

}  // namespace lockstep
