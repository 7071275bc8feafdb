#include "coordinator/metrics.h"

#include <cmath>
#include <mutex>

#include "absl/strings/str_cat.h"
#include "coordinator/names.h"
#include "prometheus/collectable.h"
#include "prometheus/exposer.h"
#include "prometheus/histogram.h"
#include "prometheus/metric_family.h"

namespace lockstep {
namespace {

using prometheus::MetricType;

// The families of one scrape. A name that ends in _total is a counter's.
class Page {
 public:
  void Add(std::string name, std::string help, double value) {
    Begin(std::move(name), std::move(help));
    Sample({}, value);
  }

  // A counter for each key from `first` to `last`.
  template <typename Label>
  void AddCounts(std::string name, std::string help, const std::string& label, int first, int last,
                 const google::protobuf::Map<int32_t, int64_t>& counts, Label value_of) {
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

class Metrics::Collector final : public prometheus::Collectable {
 public:
  explicit Collector(int world_size) : world_size(world_size) {}

  std::vector<prometheus::MetricFamily> Collect() const override {
    const std::scoped_lock lock(mutex);
    Page page;
    AddSteps(page);
    AddRecovery(page);
    page.families.push_back({"lockstep_decision_seconds",
                             "From a step's last vote to its decision being durable and sent.",
                             MetricType::Histogram,
                             {decision_seconds.Collect()}});
    return std::move(page.families);
  }

  const int world_size;
  prometheus::Histogram decision_seconds{prometheus::Histogram::BucketBoundaries{
      1e-4, 2.5e-4, 5e-4, 1e-3, 2.5e-3, 5e-3, 0.01, 0.025, 0.05, 0.1, 0.25, 1, 5}};

  mutable std::mutex mutex;  // Guards all below.
  v1::RunState state;
  v1::StepRecord applied;  // The last that this coordinator saw.
  double finite_loss = 0;
  int connected = 0;
  uint64_t generation = 0;
  bool record_blocked = false;

 private:
  void AddSteps(Page& page) const {
    const v1::StepRecord& head = state.head();
    const v1::Totals& totals = state.totals();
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
                   world_size - 1, totals.origins(), [](int rank) { return absl::StrCat(rank); });
  }

  void AddRecovery(Page& page) const {
    const v1::Totals& totals = state.totals();
    page.Add("workers_connected", "Workers with an open stream, standbys included.", connected);
    page.Add("generation", "Counts the changes of membership.", generation);
    page.Add("steps_redone_total", "Recorded updates that were done again in catch-up.",
             totals.redone());
    page.Add("checkpoint_step", "The step of the last committed checkpoint.",
             totals.checkpoint_step());
    page.Add("checkpoint_timestamp_seconds", "When that was committed, or 0.",
             totals.checkpoint_unix_micros() / 1e6);
    page.Add("record_blocked", "1 while the run waits for a record that cannot be written.",
             record_blocked ? 1 : 0);
    page.AddCounts("recoveries_total", "Times that the run went on after an interruption.", "cause",
                   1, v1::Cause_MAX, totals.recoveries(), NameOfNumber<v1::Cause>);
    page.AddCounts("events_total", "Events in the record.", "kind", 0, v1::Event::Kind_MAX,
                   totals.events(), NameOfNumber<v1::Event::Kind>);
  }
};

struct Metrics::Server : prometheus::Exposer {
  using Exposer::Exposer;
};

Metrics::Metrics(int world_size) : collector_(std::make_shared<Collector>(world_size)) {}
Metrics::~Metrics() = default;

absl::StatusOr<HostPort> Metrics::Serve(HostPort address) {
  try {
    server_ = std::make_unique<Server>(address.ToString());
  } catch (const std::exception&) {
    return absl::UnavailableError(absl::StrCat(
        "cannot serve metrics on ", address.ToString(),
        ": the port is taken, or the address is not this machine's. Change --metrics-listen."));
  }
  server_->RegisterCollectable(collector_);
  address.port = server_->GetListeningPorts().front();
  return address;
}

void Metrics::Show(const v1::RunState& state) {
  const std::scoped_lock lock(collector_->mutex);
  collector_->state = state;
  if (state.head().decision().apply()) collector_->applied = state.head();
  if (std::isfinite(state.head().loss())) collector_->finite_loss = state.head().loss();
}

void Metrics::Show(const Roster& roster) {
  const std::scoped_lock lock(collector_->mutex);
  collector_->connected = roster.connected();
  collector_->generation = roster.generation();
}

void Metrics::SetRecordBlocked(bool blocked) {
  const std::scoped_lock lock(collector_->mutex);
  collector_->record_blocked = blocked;
}

void Metrics::OnDecisionSent(absl::Duration since_last_vote) {
  collector_->decision_seconds.Observe(absl::ToDoubleSeconds(since_last_vote));
}

}  // namespace lockstep
