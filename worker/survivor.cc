#include "worker/survivor.h"

#include <algorithm>

#include "absl/strings/str_format.h"
#include "base/error.h"
#include "base/log.h"
#include "base/status_macros.h"
#include "checkpoint/mark.h"
#include "job/job_file.h"
#include "models/family.h"

namespace lockstep {
namespace {

std::string CardOf(const Backend& backend) {
  return backend.gpu != nullptr ? backend.gpu->Identity() : "";
}

}  // namespace

void Survivor::Keep(const v1::Assignment& assignment, const Trainer& trainer,
                    const Backend& backend) {
  if (!kept_) checksum_.reset();
  kept_.emplace(trainer.state(), trainer.state_memory(), backend.device,
                ArchitectureOf(assignment.job().model()),
                ToDuration(assignment.job().spec().faults().step_timeout()));
  *holding_.mutable_state() = assignment.state();
  holding_.clear_update();
  holding_.set_rank(assignment.rank());
  holding_.set_data(kept_->position().data.size);
  card_ = CardOf(backend);
}

void Survivor::OnApplied(const v1::Decision& decision) {
  if (!decision.apply()) return;
  holding_.mutable_state()->set_updates(decision.adam_count());
  checksum_.reset();
}

bool Survivor::Has(const v1::StateId& state) const {
  return kept_ && state.lineage() == holding_.state().lineage() &&
         state.updates() == holding_.state().updates();
}

bool Survivor::Holds(const v1::Assignment& assignment, const Backend& backend) const {
  const Position position = Position::OfRank(assignment.rank(), backend.job.spec().parallel());
  return Has(assignment.state()) && position.part() == kept_->position().part() &&
         card_ == CardOf(backend);
}

absl::Status Survivor::Verify(std::optional<uint32_t> crc32c) {
  const absl::StatusOr<uint32_t> found = kept_->Checksum();
  if (found.ok() && crc32c.value_or(*found) == *found) {
    checksum_ = *found;
    return absl::OkStatus();
  }
  Forget();
  RETURN_IF_ERROR(found.status());
  return CorruptionError(absl::StrFormat("has checksum %08x, and not %08x", *found, *crc32c));
}

v1::Holding Survivor::TakeStock() {
  if (!kept_) return {};
  if (const absl::Status verified = Verify(checksum_); !verified.ok()) {
    Log(absl::StrCat("this worker has lost its state: ", verified.message()));
    return {};
  }
  v1::Holding holding = holding_;
  holding.set_crc32c(*checksum_);
  return holding;
}

absl::StatusOr<v1::Shard> Survivor::Rescue(const v1::Rescue& rescue, Storage& storage,
                                           const std::string& mark, Interrupted interrupted) {
  if (!Has(rescue.state())) return CorruptionError("it no longer has the state");
  RETURN_IF_ERROR(WithContext(Verify(checksum_), "the state in its memory"));
  RETURN_IF_ERROR(RequireMark(storage, mark));
  return kept_->Save(storage, ShardPath(rescue.checkpoint(), rescue.writer()),
                     {rescue.turn(), rescue.turns()}, interrupted);
}

const v1::Healing::Transfer* IncomingTransfer(const v1::Assignment& assignment) {
  const auto& transfers = assignment.healing().transfers();
  const auto found =
      std::ranges::find(transfers, assignment.rank(), &v1::Healing::Transfer::receiver);
  return found == transfers.end() ? nullptr : &*found;
}

}  // namespace lockstep
