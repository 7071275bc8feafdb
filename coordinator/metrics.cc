#include "coordinator/metrics.h"

#include <cmath>
#include <set>

#include "absl/strings/str_cat.h"
#include "coordinator/decide.h"

namespace lockstep {

Metrics::Metrics(int world_size, const v1::ScalerState& scaler)
    : loss_scale_(NewGauge("lockstep_loss_scale", "The loss scale for the next step.")),
      growth_tracker_(NewGauge("lockstep_growth_tracker",
                               "Clean steps counted towards the scale's next growth.")),
      step_(NewGauge("lockstep_step", "The last decided step.")),
      loss_(NewGauge("lockstep_loss", "The last finite loss.")),
      grad_norm_(NewGauge("lockstep_grad_norm",
                          "The last applied step's gradient norm, unscaled and before clipping.")),
      clip_coefficient_(
          NewGauge("lockstep_clip_coefficient", "The last applied step's clip coefficient.")),
      learning_rate_(NewGauge("lockstep_learning_rate", "The last applied step's learning rate.")),
      workers_connected_(NewGauge("lockstep_workers_connected",
                                  "Workers with an open stream, spare ones included.")),
      applied_(
          NewCounters("lockstep_steps_applied_total", "Steps that updated the weights.").Add({})),
      tokens_(NewCounters("lockstep_tokens_total",
                          "Supervised tokens of all decided steps, skipped ones included.")
                  .Add({})),
      decision_seconds_(prometheus::BuildHistogram()
                            .Name("lockstep_decision_seconds")
                            .Help("From a step's last vote to its decision being durable and sent.")
                            .Register(*registry_)
                            .Add({}, prometheus::Histogram::BucketBoundaries{
                                         1e-4, 2.5e-4, 5e-4, 1e-3, 2.5e-3, 5e-3, 0.01, 0.025, 0.05,
                                         0.1, 0.25, 1, 5})) {
  auto& skipped = NewCounters("lockstep_steps_skipped_total", "Skipped steps.");
  for (int number = v1::SKIP_REASON_NONE + 1; number <= v1::SkipReason_MAX; ++number) {
    const auto reason = static_cast<v1::SkipReason>(number);
    skipped_[reason] = &skipped.Add({{"reason", NameOf(reason)}});
  }
  auto& origins = NewCounters("lockstep_nonfinite_origin_total",
                              "Skipped steps in which a bad value was first seen on this rank.");
  for (int rank = 0; rank < world_size; ++rank)
    origins_.push_back(&origins.Add({{"rank", absl::StrCat(rank)}}));
  auto& recoveries = NewCounters("lockstep_recoveries_total",
                                 "Times that the run went on after losing a process.");
  for (const char* cause : {"worker_lost", "worker_hung", "drain", "coordinator_restart"})
    recoveries.Add({{"cause", cause}});
  loss_scale_.Set(scaler.scale());
}

absl::StatusOr<HostPort> Metrics::Serve(HostPort address) {
  try {
    exposer_ = std::make_unique<prometheus::Exposer>(address.ToString());
  } catch (const std::exception&) {
    return absl::UnavailableError(absl::StrCat(
        "cannot serve metrics on ", address.ToString(),
        ": the port is taken, or the address is not this machine's. Change --metrics-listen."));
  }
  exposer_->RegisterCollectable(registry_);
  address.port = exposer_->GetListeningPorts().front();
  return address;
}

void Metrics::OnStep(const v1::StepRecord& step) {
  const v1::Decision& decision = step.decision();
  loss_scale_.Set(step.scaler().scale());
  growth_tracker_.Set(step.scaler().growth_tracker());
  step_.Set(decision.step());
  tokens_.Increment(step.tokens());
  if (std::isfinite(step.loss())) loss_.Set(step.loss());
  if (decision.apply()) {
    applied_.Increment();
    grad_norm_.Set(step.grad_norm());
    clip_coefficient_.Set(decision.clip_coefficient());
    learning_rate_.Set(decision.learning_rate());
    return;
  }
  skipped_.at(decision.reason())->Increment();
  std::set<int> ranks;
  for (const v1::Origin& origin : step.origins()) ranks.insert(origin.rank());
  for (const int rank : ranks) origins_[rank]->Increment();
}

void Metrics::OnDecisionSent(absl::Duration since_last_vote) {
  decision_seconds_.Observe(absl::ToDoubleSeconds(since_last_vote));
}

prometheus::Gauge& Metrics::NewGauge(const char* name, const char* help) {
  return prometheus::BuildGauge().Name(name).Help(help).Register(*registry_).Add({});
}

prometheus::Family<prometheus::Counter>& Metrics::NewCounters(const char* name, const char* help) {
  return prometheus::BuildCounter().Name(name).Help(help).Register(*registry_);
}

}  // namespace lockstep
