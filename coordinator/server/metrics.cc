#include "coordinator/server/metrics.h"

#include <cmath>
#include <deque>
#include <set>

#include "absl/strings/str_cat.h"
#include "base/error.h"
#include "base/mutex.h"
#include "base/net.h"
#include "coordinator/core/names.h"
#include "coordinator/core/rows.h"
#include "prometheus/collectable.h"
#include "prometheus/histogram.h"
#include "prometheus/metric_family.h"
#include "prometheus/text_serializer.h"

namespace lockstep {
namespace {

using prometheus::MetricType;

constexpr std::chrono::minutes kPeakWindow{1};

// Builds the metric families of one scrape. A name that ends in _total makes a counter, and any
// other a gauge.
class Page {
 public:
  void Add(std::string name, std::string help, double value) {
    Begin(std::move(name), std::move(help));
    Sample({}, value);
  }

  // Adds one sample for each key from `first` to `last`, with `value_of(key)` as its label.
  template <typename Count, typename Label>
  void AddCounts(std::string name, std::string help, const std::string& label, int first, int last,
                 const google::protobuf::Map<int32_t, Count>& counts, Label value_of) {
    Begin(std::move(name), std::move(help));
    for (int key = first; key <= last; ++key)
      Sample({{label, value_of(key)}}, counts.contains(key) ? counts.at(key) : 0);
  }

  void Begin(std::string name, std::string help) {
    const MetricType type = name.ends_with("_total") ? MetricType::Counter : MetricType::Gauge;
    families.push_back({"lockstep_" + std::move(name), std::move(help), type});
  }

  void Sample(std::vector<prometheus::ClientMetric::Label> labels, double value) {
    prometheus::ClientMetric& metric = families.back().metric.emplace_back();
    metric.label = std::move(labels);
    metric.counter.value = metric.gauge.value = value;
  }

  std::vector<prometheus::MetricFamily> families;
};

template <typename Enum>
std::string NameOfNumber(int number) {
  return NameOf(static_cast<Enum>(number));
}

}  // namespace

// Holds what the next scrape shows. Collect() runs on the HTTP server's thread.
class Metrics::Collector final : public prometheus::Collectable {
 public:
  std::vector<prometheus::MetricFamily> Collect() const override {
    const MutexLock lock(mutex);
    Page page;
    AddSteps(page);
    AddRun(page);
    AddRecovery(page);
    AddGuard(page);
    page.families.push_back({"lockstep_decision_seconds",
                             "From a step's last vote to its decision being durable and sent.",
                             MetricType::Histogram,
                             {decision_seconds.Collect()}});
    return std::move(page.families);
  }

  prometheus::Histogram decision_seconds{prometheus::Histogram::BucketBoundaries{
      1e-4, 2.5e-4, 5e-4, 1e-3, 2.5e-3, 5e-3, 0.01, 0.025, 0.05, 0.1, 0.25, 1, 5}};

  mutable Mutex mutex;
  v1::RunStatus status ABSL_GUARDED_BY(mutex);
  v1::StepRecord applied ABSL_GUARDED_BY(mutex);  // The last update that this coordinator saw.
  double finite_loss ABSL_GUARDED_BY(mutex) = 0;
  // The gradient norms of the last kPeakWindow that no later one exceeds. The first is the largest.
  std::deque<std::pair<std::chrono::steady_clock::time_point, double>> peaks ABSL_GUARDED_BY(mutex);

 private:
  void AddSteps(Page& page) const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex) {
    const v1::StepRecord& head = status.head();
    const v1::Totals& totals = status.totals();
    page.Add("step", "The last decided step.", head.decision().step());
    page.Add("loss_scale", "The loss scale for the next step.", head.scaler().scale());
    page.Add("growth_tracker", "Clean steps counted towards the scale's next growth.",
             head.scaler().growth_tracker());
    page.Add("loss", "The last finite loss.", finite_loss);
    page.Add("grad_norm", "The last applied step's gradient norm, unscaled and before clipping.",
             applied.grad_norm());
    page.Add("clip_coefficient", "The last applied step's clip coefficient.",
             applied.decision().clip_coefficient());
    page.Add("learning_rate", "The last applied step's learning rate.",
             applied.decision().learning_rate());
    page.Add("steps_applied_total", "Steps that updated the weights.", totals.applied());
    page.Add("tokens_total", "Supervised tokens of all decided steps, skipped ones included.",
             totals.tokens());
    page.AddCounts("steps_skipped_total", "Skipped steps.", "reason", 1, v1::SkipReason_MAX,
                   totals.skipped(), NameOfNumber<v1::SkipReason>);
    page.AddCounts("nonfinite_origin_total",
                   "Skipped steps in which a bad value was first seen on this rank.", "rank", 0,
                   status.workers_needed() - 1, totals.origins(),
                   [](int rank) { return absl::StrCat(rank); });
  }

  void AddRun(Page& page) const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex) {
    page.Begin("state", "1 for the state that the run is in, and 0 for the others.");
    for (int state = 0; state < v1::STATE_NOT_RUNNING; ++state)
      page.Sample({{"state", NameOfNumber<v1::State>(state)}}, state == status.state() ? 1 : 0);
    page.Add("validation_loss", "The last one, or NaN.",
             status.has_validation() ? status.validation().loss() : NAN);
    if (!status.validation().sources().empty())
      page.Begin("validation_source_loss", "The last validation loss of each source.");
    std::set<std::string> named;  // Prometheus refuses a page with a series twice.
    for (const v1::SourceValidation& source : status.validation().sources()) {
      if (named.insert(source.name()).second)
        page.Sample({{"source", source.name()}}, source.loss());
    }
    page.Add("final_step", "The job's steps.", status.steps());
    page.Add("applied_timestamp_seconds", "When the last update was applied or redone, or 0.",
             status.totals().applied_unix_micros() / 1e6);
    page.Add("clip_norm", "The norm above which gradients are clipped, or 0.", status.clip_norm());
    page.Add("grad_norm_max", "The largest gradient norm in the minute up to the last update.",
             peaks.empty() ? applied.grad_norm() : peaks.front().second);
    page.Begin("rank_compute_seconds",
               "A rank's own time for its last forward and backward passes.");
    for (int rank = 0; rank < status.workers_needed(); ++rank)
      page.Sample({{"rank", absl::StrCat(rank)}},
                  rank < status.ranks_size() ? status.ranks(rank).compute_seconds() : 0);
  }

  void AddGuard(Page& page) const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex) {
    const v1::Totals& totals = status.totals();
    page.Add("suspicious_steps_total", "Steps that stood out from the guard's window.",
             totals.suspicious());
    page.AddCounts("diagnoses_total", "What the guard has found.", "diagnosis", 1,
                   v1::Diagnosis_MAX, totals.diagnoses(), NameOfNumber<v1::Diagnosis>);
    page.Add("rollbacks_total", "Rollbacks, by the guard or by an operator.",
             CountOf(v1::Event::KIND_ROLLBACK, totals));
    const v1::Readings& readings = status.readings();
    page.Add("update_norm", "How far the last update moved the weights, or NaN.",
             readings.has_update_norm() ? readings.update_norm() : NAN);
    page.Add(
        "gradient_underflow_ratio",
        "The share of activation gradients that were zero or subnormal at the last probe, or NaN.",
        readings.has_underflow_ratio() ? readings.underflow_ratio() : NAN);
    page.Add(
        "overflow_headroom_bits",
        "How often the largest gradient of the last probe could double and stay finite, or NaN.",
        readings.has_headroom_bits() ? readings.headroom_bits() : NAN);
  }

  void AddRecovery(Page& page) const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex) {
    const v1::Totals& totals = status.totals();
    page.Add("workers_needed", "The ranks of the job's full layout.", status.workers_needed());
    page.Add("data_parallel", "The replicas that the run has, or had last.", status.data());
    page.AddCounts("time_seconds_total", "Where the run's time has gone.", "use", 0,
                   v1::TimeUse_MAX, totals.seconds(), NameOfNumber<v1::TimeUse>);
    page.Add("workers_connected", "Workers with an open stream, standbys included.",
             status.workers_connected());
    page.Add("generation", "Counts the changes of membership.", status.generation());
    page.Add("steps_redone_total", "Recorded updates that were done again in catch-up.",
             totals.redone());
    // The coordinator sees no checkpoint of an external run, and a 0 would raise an alert.
    if (status.workload() != v1::WORKLOAD_EXTERNAL) {
      page.Add("checkpoint_step", "The step of the last committed checkpoint.",
               totals.checkpoint_step());
      page.Add("checkpoint_timestamp_seconds", "When that was committed, or 0.",
               totals.checkpoint_unix_micros() / 1e6);
    }
    page.Add("record_blocked", "1 while the run waits for a record that cannot be written.",
             status.state() == v1::STATE_BLOCKED ? 1 : 0);
    page.AddCounts("recoveries_total", "Times that the run went on after an interruption.", "cause",
                   1, v1::Cause_MAX, totals.recoveries(), NameOfNumber<v1::Cause>);
    page.AddCounts("events_total", "Events in the record.", "kind", 0, v1::Event::Kind_MAX,
                   totals.events(), NameOfNumber<v1::Event::Kind>);
  }
};

Metrics::Metrics() : collector_(std::make_shared<Collector>()) {}
Metrics::~Metrics() = default;

absl::StatusOr<HostPort> Metrics::Serve(HostPort address) {
  server_ = PageServer::Listen(address, "/metrics", [collector = collector_] {
    return prometheus::TextSerializer().Serialize(collector->Collect());
  });
  if (server_ == nullptr) {
    return HostError(
        "cannot serve metrics on ", address.ToString(),
        ": the port is taken, or the address is not this machine's. Change --metrics-listen.");
  }
  address.port = server_->port();
  return address;
}

void Metrics::Show(v1::RunStatus status) {
  const MutexLock lock(collector_->mutex);
  if (status.head().decision().apply()) collector_->applied = status.head();
  if (std::isfinite(status.head().loss())) collector_->finite_loss = status.head().loss();
  collector_->status = std::move(status);
}

void Metrics::OnDecisionSent(const v1::StepRecord& step, absl::Duration since_last_vote) {
  collector_->decision_seconds.Observe(absl::ToDoubleSeconds(since_last_vote));
  if (!step.decision().apply()) return;
  const auto now = std::chrono::steady_clock::now();
  const MutexLock lock(collector_->mutex);
  auto& peaks = collector_->peaks;
  while (!peaks.empty() && peaks.back().second <= step.grad_norm()) peaks.pop_back();
  peaks.emplace_back(now, step.grad_norm());
  while (now - peaks.front().first > kPeakWindow) peaks.pop_front();
}

}  // namespace lockstep
