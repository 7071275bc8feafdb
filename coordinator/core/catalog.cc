#include "coordinator/core/catalog.h"

#include <algorithm>
#include <ranges>
#include <utility>

#include "base/error.h"
#include "checkpoint/names.h"
#include "job/layout.h"

namespace lockstep {

Catalog::Catalog(Setup setup, v1::CheckpointList committed, v1::RunState& state)
    : setup_(std::move(setup)), committed_(std::move(committed)), state_(state) {}

absl::StatusOr<std::optional<v1::Checkpoint>> Catalog::NewestWhole() const {
  if (committed_.checkpoints().empty()) return std::nullopt;
  for (const v1::Checkpoint& checkpoint : std::views::reverse(committed_.checkpoints())) {
    if (!damage_.contains(checkpoint.name())) return checkpoint;
  }
  return BadInput(
      "every checkpoint is damaged, and the run will not start again from step 1. "
      "Restore one from a copy, or use a new --run-dir. The newest: ",
      damage_.at(committed_.checkpoints().rbegin()->name()));
}

v1::CheckpointOrder Catalog::Order(uint64_t generation, Effects& effects) {
  v1::Cursor& cursor = *state_.mutable_cursor();
  v1::Checkpoint& checkpoint = *cursor.mutable_last_ordered();
  const int64_t step = cursor.at().decision().step();
  checkpoint.set_number(checkpoint.number() + 1);
  // A second try gets a folder of its own, since the first may still be being deleted.
  checkpoint.set_name(
      absl::StrCat(CheckpointFolderName(step, setup_.run_id, generation),
                   checkpoint.step() == step ? absl::StrCat("-", checkpoint.number()) : ""));
  checkpoint.set_step(step);
  checkpoint.set_adam_count(cursor.at().decision().adam_count());
  *checkpoint.mutable_scaler() = cursor.at().scaler();
  *cursor.add_pending() = checkpoint;
  if (effects.prune) effects.prune->keep.insert(checkpoint.name());

  v1::CheckpointOrder order;
  order.set_folder(FolderOf(checkpoint.name()));
  order.set_number(checkpoint.number());
  return order;
}

const v1::Checkpoint* Catalog::Pending(const std::string& name) const {
  const auto& pending = state_.cursor().pending();
  const auto found = std::ranges::find(pending, name, &v1::Checkpoint::name);
  return found == pending.end() ? nullptr : &*found;
}

bool Catalog::IsWriting(int64_t step) const {
  const v1::Checkpoint& last = state_.cursor().last_ordered();
  return last.step() == step && Pending(last.name()) != nullptr;
}

std::optional<int> Catalog::RankStillWriting() const {
  const std::string& name = state_.cursor().last_ordered().name();
  if (Pending(name) == nullptr) return std::nullopt;
  const auto found = reports_.find(name);
  for (int rank = 0; rank < WorldSize(setup_.job.spec().parallel()); ++rank) {
    if (found == reports_.end() || !found->second.contains(rank)) return rank;
  }
  return std::nullopt;
}

std::optional<std::pair<std::string, absl::Status>> Catalog::OnReport(int rank,
                                                                      const v1::ShardReport& report,
                                                                      uint64_t generation,
                                                                      Effects& effects) {
  const auto& pending = state_.cursor().pending();
  const auto checkpoint = std::ranges::find(pending, report.number(), &v1::Checkpoint::number);
  if (checkpoint == pending.end()) return std::nullopt;
  std::map<int, v1::ShardReport>& reports = reports_[checkpoint->name()];
  if (!reports.emplace(rank, report).second ||
      std::ssize(reports) < WorldSize(setup_.job.spec().parallel()))
    return std::nullopt;

  v1::Manifest manifest;
  for (const auto& [writer, one] : reports) {
    if (!one.has_written()) {
      return std::pair(checkpoint->name(),
                       absl::UnavailableError(absl::StrCat("rank ", writer, ": ", one.error())));
    }
    *manifest.add_shards() = one.written();
  }
  manifest.set_run_id(setup_.run_id);
  manifest.set_generation(generation);
  manifest.set_step(checkpoint->step());
  manifest.set_adam_count(checkpoint->adam_count());
  *manifest.mutable_scaler() = checkpoint->scaler();
  if (state_.gpu_choices().micro() > 0) *manifest.mutable_gpu_choices() = state_.gpu_choices();
  *manifest.mutable_job() = setup_.job;
  effects.manifests.push_back({checkpoint->name(), std::move(manifest)});
  return std::nullopt;
}

// The newer ones that catch-up has yet to reach are damaged, or they would have been loaded. They
// stay, and do not count towards `keep`.
void Catalog::Commit(const std::string& name, Effects& effects) {
  const v1::Checkpoint added = *Pending(name);
  std::vector<v1::Checkpoint> kept = {added};
  int room = setup_.job.spec().checkpoint().keep() - 1;
  for (const v1::Checkpoint& other : std::views::reverse(committed_.checkpoints())) {
    const bool whole_and_older = other.step() < added.step() && !damage_.contains(other.name());
    if (other.step() > added.step() || (whole_and_older && room-- > 0)) kept.push_back(other);
  }
  std::ranges::sort(kept, {}, &v1::Checkpoint::step);

  // A rank repeats only its last report, so an earlier order may never be complete.
  v1::Cursor& cursor = *state_.mutable_cursor();
  auto& pending = *cursor.mutable_pending();
  pending.erase(pending.begin(), std::ranges::find(pending, name, &v1::Checkpoint::name) + 1);
  cursor.set_saved_step(added.step());
  Retain(kept, effects);
}

void Catalog::Abandon(const std::string& name, Effects& effects) {
  auto& pending = *state_.mutable_cursor()->mutable_pending();
  pending.erase(std::ranges::find(pending, name, &v1::Checkpoint::name));
  Sweep(effects);
}

void Catalog::Supersede(int64_t step, Effects& effects) {
  const auto& all = committed_.checkpoints();
  Retain({all.begin(), std::ranges::lower_bound(all, step, {}, &v1::Checkpoint::step)}, effects);
}

void Catalog::Retain(const std::vector<v1::Checkpoint>& kept, Effects& effects) {
  const v1::CheckpointList before = committed_;
  committed_.mutable_checkpoints()->Assign(kept.begin(), kept.end());
  effects.writes.checkpoints = committed_;
  Sweep(effects);
  for (const v1::Checkpoint& checkpoint : before.checkpoints()) {
    if (!effects.prune->keep.contains(checkpoint.name()))
      effects.prune->drop.push_back(checkpoint.name());
  }
}

void Catalog::Sweep(Effects& effects) {
  std::erase_if(reports_, [&](const auto& entry) { return Pending(entry.first) == nullptr; });
  if (!effects.prune) effects.prune.emplace();
  std::set<std::string>& keep = effects.prune->keep = {};
  for (const v1::Checkpoint& checkpoint : committed_.checkpoints()) keep.insert(checkpoint.name());
  for (const v1::Checkpoint& checkpoint : state_.cursor().pending()) keep.insert(checkpoint.name());
}

}  // namespace lockstep
