#include "worker/trainer.h"

#include <cmath>
#include <limits>

#include "absl/memory/memory.h"
#include "absl/strings/str_format.h"
#include "base/status_macros.h"
#include "job/job_file.h"
#include "worker/checkpoint/initial_weights.h"
#include "worker/model/gpt2.h"
#include "worker/optimizer/adamw.h"

namespace lockstep {

absl::StatusOr<std::unique_ptr<Trainer>> Trainer::Create(const v1::ResolvedJob& job, int rank,
                                                         Device& device) {
  ASSIGN_OR_RETURN(Corpus corpus, Corpus::Open(job));
  auto trainer = absl::WrapUnique(new Trainer(job, rank, std::move(corpus)));
  RETURN_IF_ERROR(trainer->Allocate(device));
  return trainer;
}

Trainer::Trainer(const v1::ResolvedJob& job, int rank, Corpus corpus)
    : job_(job),
      rank_(rank),
      position_(Position::OfRank(rank, spec_.parallel())),
      timeout_(ToDuration(spec_.faults().step_timeout())),
      state_(job, position_, plan_),
      batches_(job, position_.data, std::move(corpus), plan_),
      executor_(MakeGpt2(job, position_.tensor, state_, plan_), state_, plan_),
      local_scan_(state_, plan_),
      reduced_scan_(state_, plan_),
      loader_(state_, timeout_, plan_),
      writer_(state_, plan_) {}

absl::Status Trainer::Allocate(Device& device) {
  plan_.Add(workspace_, DType::kByte, 1, device.WorkspaceBytes(executor_.workload()));
  RETURN_IF_ERROR(plan_.Allocate(device));
  ASSIGN_OR_RETURN(lanes_.compute, device.NewStream(workspace_));
  ASSIGN_OR_RETURN(lanes_.reduce, device.NewStream(Tensor()));
  ASSIGN_OR_RETURN(lanes_.handover, device.NewEvent());
  return absl::OkStatus();
}

absl::Status Trainer::LoadInitialWeights() {
  ASSIGN_OR_RETURN(const TensorSource weights, InitialWeights(job_));
  state_.Zero(Role::kFirstMoment, *lanes_.compute);
  state_.Zero(Role::kSecondMoment, *lanes_.compute);
  return loader_.Load(Role::kMaster, weights, *lanes_.compute);
}

absl::Status Trainer::LoadCheckpoint(const std::string& folder, int64_t step) {
  return loader_.LoadCheckpoint(folder, step, {rank_, WorldSize(spec_.parallel())},
                                *lanes_.compute);
}

absl::StatusOr<v1::Vote> Trainer::ComputeVote(const v1::StepOrder& order, const Groups& groups) {
  Stream& stream = *lanes_.compute;
  const auto own_clock = [&] {
    return absl::FromChrono(std::chrono::steady_clock::now().time_since_epoch()) -
           groups.tensor->blocked() - groups.data->blocked();
  };
  const absl::Duration begun = own_clock();
  RETURN_IF_ERROR(batches_.Load(order.step(), order.loss_scale(), stream));
  executor_.QueueStep(batches_, groups, lanes_, [&](int unit) {
    QueueDrills(order.step(), unit);
    local_scan_.QueueUnit(unit, stream);
  });
  local_scan_.QueueDownload(stream);
  batches_.QueueLossDownload(stream);
  // The last reduction goes on meanwhile, so this wait leaves the device no less busy.
  stream.Fail(lanes_.reduce->status());
  RETURN_IF_ERROR(stream.Wait(absl::Now() + timeout_));
  const absl::Duration computing = own_clock() - begun;

  // With no replicas nothing is reduced, and the one scan serves for both.
  const bool reduced = position_.data.size > 1;
  if (reduced) {
    Executor::JoinReductions(lanes_);
    for (int unit = 0; unit < state_.units(); ++unit) reduced_scan_.QueueUnit(unit, stream);
    reduced_scan_.QueueDownload(stream);
    RETURN_IF_ERROR(stream.Wait(absl::Now() + timeout_));
  }

  v1::Vote vote;
  vote.set_step(order.step());
  vote.set_round(order.round());
  vote.set_loss_scale(order.loss_scale());
  const double loss_sum = batches_.LossSum();
  vote.set_nonfinite_loss(!std::isfinite(loss_sum));
  if (position_.tensor.index == 0) {  // The others of its group saw the same tokens.
    vote.set_loss_sum(loss_sum);
    vote.set_tokens(batches_.tokens());
  }
  const GradientScan& applied = reduced ? reduced_scan_ : local_scan_;
  applied.AddNorms(order.loss_scale(), vote);
  local_scan_.NameNonfinite(*vote.mutable_nonfinite_before_reduction());
  applied.NameNonfinite(*vote.mutable_nonfinite_after_reduction());
  (vote.nonfinite_before_reduction().empty() ? applied : local_scan_)
      .NameNans(*vote.mutable_holding_nan());
  if (std::isnan(loss_sum)) vote.add_holding_nan("loss");
  vote.set_compute_seconds(absl::ToDoubleSeconds(computing));
  return vote;
}

void Trainer::Apply(const v1::Decision& decision) {
  if (decision.apply()) QueueUpdate(decision, state_, *lanes_.compute);
}

absl::Status Trainer::StartCheckpoint(const v1::CheckpointOrder& order,
                                      std::function<void(const v1::ShardReport&)> report) {
  return writer_.Start(absl::StrFormat("%s/rank-%05d.safetensors", order.folder(), rank_),
                       *lanes_.compute, timeout_,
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
    if (drill.step() != step || drill.rank() != rank_) continue;
    for (const Parameter* parameter : state_.Stored(unit)) {
      if (parameter->name != drill.tensor()) continue;
      lanes_.compute->Run(op::Fill{
          state_.Flat(Role::kGradients, unit).Elements(parameter->offset, 1),
          drill.value() == v1::Drill::VALUE_NAN ? Limits::quiet_NaN() : Limits::infinity()});
    }
  }
}

}  // namespace lockstep
