// The coordinator's Prometheus metrics. docs/commands.md lists them.
#pragma once

#include <map>
#include <memory>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "base/command_line.h"
#include "prometheus/counter.h"
#include "prometheus/exposer.h"
#include "prometheus/gauge.h"
#include "prometheus/histogram.h"
#include "prometheus/registry.h"
#include "proto/record.pb.h"

namespace lockstep {

// Every label value exists from the start, at 0, so that increase() sees the first event.
class Metrics {
 public:
  Metrics(int world_size, const v1::ScalerState& scaler);

  // Serves /metrics, and returns the address with the port that was taken.
  absl::StatusOr<HostPort> Serve(HostPort address);

  void OnStep(const v1::StepRecord& step);
  void OnDecisionSent(absl::Duration since_last_vote);
  void SetWorkersConnected(int count) { workers_connected_.Set(count); }

 private:
  prometheus::Gauge& NewGauge(const char* name, const char* help);
  prometheus::Family<prometheus::Counter>& NewCounters(const char* name, const char* help);

  std::shared_ptr<prometheus::Registry> registry_ = std::make_shared<prometheus::Registry>();
  prometheus::Gauge& loss_scale_;
  prometheus::Gauge& growth_tracker_;
  prometheus::Gauge& step_;
  prometheus::Gauge& loss_;
  prometheus::Gauge& grad_norm_;
  prometheus::Gauge& clip_coefficient_;
  prometheus::Gauge& learning_rate_;
  prometheus::Gauge& workers_connected_;
  prometheus::Counter& applied_;
  prometheus::Counter& tokens_;
  prometheus::Histogram& decision_seconds_;
  std::map<v1::SkipReason, prometheus::Counter*> skipped_;
  std::vector<prometheus::Counter*> origins_;  // By rank.
  std::unique_ptr<prometheus::Exposer> exposer_;
};

}  // namespace lockstep
