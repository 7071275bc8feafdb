// The part of Run that obeys `lockstep set` and `lockstep rollback`. Each is stored when it comes,
// and takes effect between two steps, in the same transaction that takes it off the list.
#include "absl/strings/str_format.h"
#include "base/error.h"
#include "base/release.h"
#include "base/status_macros.h"
#include "coordinator/core/interventions.h"
#include "coordinator/core/run.h"
#include "job/amendments.h"
#include "job/blend_weights.h"
#include "job/job_version.h"
#include "job/protocol.h"

namespace lockstep {

absl::Status Run::OnIntervention(const v1::CommandRequest& request) {
  ASSIGN_OR_RETURN(v1::Intervention intervention,
                   ParseIntervention(request, job_, State(), checkpoints_.committed()));
  RETURN_IF_ERROR(RequireWorkersToKnow(intervention));
  requests_.interventions.push_back(std::move(intervention));
  return absl::OkStatus();
}

// An older worker would pass over what it does not know in an order, and train on the wrong batch.
absl::Status Run::RequireWorkersToKnow(const v1::Intervention& intervention) const {
  v1::ResolvedJob job = job_;
  Amend(intervention.amendments(), job).IgnoreError();
  if (intervention.skip() > 0) job.set_batches_shifted(true);
  for (const Member* member : members_.Everyone()) {
    if (VersionOf(job) <= std::max(member->identity.job_version(), VersionOf(job_))) continue;
    return BadInput(member->Name(), " is of release ", ReleaseOf(member->identity.version()),
                    ", which is too old for that. Give the workers the coordinator's release ",
                    kRelease, ".");
  }
  return absl::OkStatus();
}

void Run::Intervene() {
  while (!requests_.interventions.empty() && phase_ != RunPhase::kEnded) {
    const v1::Intervention next = requests_.interventions.front();
    const bool goes_back =
        next.has_rollback_step() && next.rollback_step() < steps_.head().decision().step();
    // A diagnosis ends first, whatever process dies meanwhile, unless the run is paused in it.
    const bool in_a_step =
        phase_ == RunPhase::kStepping || (guard_.inquiring() && !requests_.pause);
    if (in_a_step && !goes_back) return;
    requests_.interventions.erase(requests_.interventions.begin());
    if (const absl::Status followed = Follow(next); !followed.ok()) {
      events_.Add(v1::Event::KIND_COMMAND_DROPPED,
                  absl::StrCat("a change can no longer be made: ", followed.message()));
    }
  }
}

// The run or its job may have changed since the intervention was taken. After an error nothing has.
absl::Status Run::Follow(const v1::Intervention& intervention) {
  const int64_t head = steps_.head().decision().step();
  const int64_t step = intervention.has_rollback_step() ? intervention.rollback_step() : head;
  if (step > head || step < EarliestStep()) return BadInput("step ", step, " is out of reach.");
  RETURN_IF_ERROR(RequireWorkersToKnow(intervention));
  v1::ResolvedJob amended = job_;
  ASSIGN_OR_RETURN(const std::vector<Change> changes, Amend(intervention.amendments(), amended));
  if (amended.spec().steps() < step)
    return BadInput("steps is ", amended.spec().steps(), ", but the run has done ", step, ".");

  if (intervention.has_rollback_step() && !RollBack(step, /*by_guard=*/false))
    return absl::OkStatus();
  const Scaler before = steps_.scaler();
  // The parts of the run refer to the spec, so it is changed in its place.
  RETURN_IF_ERROR(Amend(intervention.amendments(), job_).status());
  // Like any other key, the weights hold from here on, also where the run has gone back.
  ReweighFrom(LastBatchUsed(job_, steps_.head()) + 1, job_);
  if (!changes.empty() || !job_.blend().empty()) StoreJob();
  if (intervention.has_rollback_step()) {
    if (intervention.skip() > 0) NoteShiftedBatches();
    events_.AddRollback("an operator", head, steps_.PassOver(std::nullopt, intervention.skip()));
  }

  const auto report = [&](const Change& change) {
    events_.Add(v1::Event::KIND_JOB_CHANGED,
                absl::StrCat(change.Describe(), ", by an operator, from step ", step + 1));
  };
  std::ranges::for_each(changes, report);
  v1::ScalerState scaler = steps_.scaler().AfterChangeFrom(before, steps_.head().scaler());
  if (intervention.has_loss_scale()) {
    report({"loss_scale.current", absl::StrFormat("%.10g", scaler.scale()),
            absl::StrFormat("%.10g", intervention.loss_scale())});
    scaler.set_scale(intervention.loss_scale());
    scaler.set_growth_tracker(0);
    scaler.set_stuck_skips(0);
  }
  steps_.SetScaler(scaler);
  guard_.Reset();
  return absl::OkStatus();
}

void Run::StoreJob() {
  effects_.writes.job = job_;
  checkpoints_.SetJob(job_);
}

}  // namespace lockstep
