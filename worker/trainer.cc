#include "worker/trainer.h"

#include <cmath>
#include <limits>

#include "absl/memory/memory.h"
#include "absl/strings/str_format.h"
#include "base/status_macros.h"
#include "job/job_file.h"
#include "storage/local_storage.h"
#include "worker/optimizer/adamw.h"
#include "worker/state/initial_weights.h"

namespace lockstep {
namespace {

v1::Vote VoteOn(const v1::StepOrder& order) {
  v1::Vote vote;
  vote.set_step(order.step());
  vote.set_round(order.round());
  vote.set_loss_scale(order.loss_scale());
  return vote;
}

}  // namespace

absl::StatusOr<std::unique_ptr<Trainer>> Trainer::Create(const v1::ResolvedJob& job, int rank,
                                                         Device& device) {
  auto trainer = absl::WrapUnique(new Trainer(job, rank, device.IsHost()));
  RETURN_IF_ERROR(trainer->batches_.Open(job));
  RETURN_IF_ERROR(trainer->validation_.Open(job));
  RETURN_IF_ERROR(trainer->Allocate(device));
  return trainer;
}

std::pair<Inventory, Workload> Trainer::Plan(const v1::ResolvedJob& job, int rank, bool on_host) {
  const Trainer trainer(job, rank, on_host);
  return {trainer.plan_.inventory(), trainer.executor_.workload()};
}

Trainer::Trainer(const v1::ResolvedJob& job, int rank, bool on_host)
    : job_(job),
      rank_(rank),
      position_(Position::OfRank(rank, spec_.parallel())),
      timeout_(ToDuration(spec_.faults().step_timeout())),
      state_(job, position_, plan_),
      batches_(job, Batches::Kind::kTraining, position_.data, plan_),
      validation_(job, Batches::Kind::kValidation, position_.data, plan_),
      executor_(Model::Make(job, state_, on_host, plan_), state_, batches_.micro_batches(),
                spec_.parallel().recompute(), plan_),
      local_scan_(state_, GradientScan::Scope::kWhole,
                  state_.IsSharded(Role::kGradients) ? batches_.micro_batches() : 1, plan_),
      reduced_scan_(state_, GradientScan::Scope::kShard, 1, plan_),
      audit_(state_, timeout_, plan_),
      loader_(state_, timeout_, plan_),
      writer_(state_, on_host, spec_.checkpoint().copy(), plan_),
      replicas_(state_) {}

absl::Status Trainer::Allocate(Device& device) {
  plan_.Add(workspace_, DType::kByte, 1, device.WorkspaceBytes(executor_.workload()));
  RETURN_IF_ERROR(plan_.Allocate(device));
  ASSIGN_OR_RETURN(stream_, device.NewStream(workspace_));
  executor_.QueueConstants(*stream_);
  return replicas_.Open(device, *stream_);
}

absl::Status Trainer::LoadInitialWeights() {
  ASSIGN_OR_RETURN(const TensorSource weights, InitialWeights(job_));
  state_.Zero(Role::kFirstMoment, *stream_);
  state_.Zero(Role::kSecondMoment, *stream_);
  return loader_.Load(Role::kMaster, weights, *stream_);
}

absl::Status Trainer::LoadCheckpoint(const std::string& folder, int64_t step) {
  return loader_.LoadCheckpoint(LocalStorage(), folder, step, {rank_, WorldSize(spec_.parallel())},
                                *stream_);
}

// Returns the rank's own time for them.
absl::StatusOr<absl::Duration> Trainer::RunPasses(const v1::StepOrder& order,
                                                  const Groups& groups) {
  const auto own_clock = [&] {
    return absl::FromChrono(std::chrono::steady_clock::now().time_since_epoch()) -
           stream_->blocked() - replicas_.blocked();
  };
  const absl::Duration begun = own_clock();
  RETURN_IF_ERROR(batches_.Load(order.step(), order.loss_scale(), *stream_));
  local_scan_.QueueReset(*stream_);
  executor_.QueueStep({batches_, groups, replicas_, *stream_}, [&](int unit, int micro_batch) {
    QueueDrills(order.step(), unit);
    local_scan_.QueueUnit(unit, micro_batch, *stream_);
  });
  local_scan_.QueueDownload(*stream_);
  if (position_.last_stage()) batches_.QueueLossDownload(*stream_);
  // The last reduction goes on meanwhile, so this wait leaves the device no less busy.
  RETURN_IF_ERROR(stream_->Wait(absl::Now() + timeout_));
  return own_clock() - begun;
}

absl::StatusOr<v1::Vote> Trainer::ComputeVote(const v1::StepOrder& order, const Groups& groups) {
  ASSIGN_OR_RETURN(const absl::Duration computing, RunPasses(order, groups));
  // Where nothing is reduced, the one scan serves for both.
  const bool reduced =
      position_.data.size > 1 || groups.mirror->axis().size > 1 || groups.kv->axis().size > 1;
  if (reduced) {
    replicas_.Finish();
    for (int unit = 0; unit < state_.units(); ++unit) reduced_scan_.QueueUnit(unit, 0, *stream_);
    reduced_scan_.QueueDownload(*stream_);
    RETURN_IF_ERROR(stream_->Wait(absl::Now() + timeout_));
  }

  v1::Vote vote = VoteOn(order);
  AddLoss(batches_, vote);
  const GradientScan& applied = reduced ? reduced_scan_ : local_scan_;
  applied.AddNorms(order.loss_scale(), vote);
  local_scan_.NameNonfinite(*vote.mutable_nonfinite_before_reduction());
  applied.NameNonfinite(*vote.mutable_nonfinite_after_reduction());
  (vote.nonfinite_before_reduction().empty() ? applied : local_scan_)
      .NameNans(*vote.mutable_holding_nan());
  vote.set_compute_seconds(absl::ToDoubleSeconds(computing));

  for (const v1::Drill& drill : spec_.inject()) {
    if (flips_armed_ && drill.value() == v1::Drill::VALUE_FLIP && drill.step() == order.step() &&
        drill.rank() == rank_) {
      ReleaseState();
      RETURN_IF_ERROR(audit_.FlipBit(drill.tensor(), *stream_));
    }
  }
  if (order.audit()) RETURN_IF_ERROR(audit_.AddDigests(*stream_, vote));
  return vote;
}

absl::StatusOr<v1::Vote> Trainer::Validate(const v1::StepOrder& order, const Groups& groups) {
  v1::Vote vote = VoteOn(order);
  const int64_t most = spec_.validation().batches();
  for (int64_t batch = 1; batch <= validation_.count() && (most == 0 || batch <= most); ++batch) {
    RETURN_IF_ERROR(validation_.Load(batch, 0, *stream_));
    executor_.QueueEvaluation({validation_, groups, replicas_, *stream_});
    if (position_.last_stage()) validation_.QueueLossDownload(*stream_);
    RETURN_IF_ERROR(stream_->Wait(absl::Now() + timeout_));
    AddLoss(validation_, vote);
  }
  return vote;
}

void Trainer::AddLoss(const Batches& batches, v1::Vote& vote) const {
  if (!position_.last_stage()) return;
  const double sum = batches.LossSum();
  if (std::isnan(sum) && !vote.nonfinite_loss()) vote.add_holding_nan("loss");
  if (!std::isfinite(sum)) vote.set_nonfinite_loss(true);
  if (position_.tensor.index > 0) return;  // The first of its group saw the same tokens.
  vote.set_loss_sum(vote.loss_sum() + sum);
  vote.set_tokens(vote.tokens() + batches.supervised());
}

void Trainer::Apply(const v1::Decision& decision) {
  if (!decision.apply()) return;
  ReleaseState();
  QueueUpdate(decision, state_, *stream_);
}

absl::Status Trainer::StartCheckpoint(const v1::CheckpointOrder& order,
                                      std::function<void(const v1::ShardReport&)> report) {
  return writer_.Start(LocalStorage(),
                       absl::StrFormat("%s/rank-%05d.safetensors", order.folder(), rank_), *stream_,
                       timeout_,
                       [number = order.number(),
                        report = std::move(report)](const absl::StatusOr<v1::Shard>& shard) {
                         v1::ShardReport result;
                         result.set_number(number);
                         if (shard.ok()) *result.mutable_written() = *shard;
                         if (!shard.ok()) result.set_error(shard.status().message());
                         report(result);
                       });
}

void Trainer::QueueDrills(int64_t step, int unit) {
  using Limits = std::numeric_limits<float>;
  for (const v1::Drill& drill : spec_.inject()) {
    if (drill.step() != step || drill.rank() != rank_ || drill.value() == v1::Drill::VALUE_FLIP)
      continue;
    for (const Parameter* parameter : state_.InWhole(unit).parameters) {
      if (parameter->name != drill.tensor()) continue;
      stream_->Run(op::Fill{
          state_.Whole(Role::kGradients, unit).Elements(parameter->offset, 1),
          drill.value() == v1::Drill::VALUE_NAN ? Limits::quiet_NaN() : Limits::infinity()});
    }
  }
}

}  // namespace lockstep
