// The coordinator's Prometheus metrics. docs/commands.md lists them.
#pragma once

#include <memory>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "base/net.h"
#include "coordinator/server/page_server.h"
#include "proto/operator.pb.h"

namespace lockstep {

// Every label value exists from the start, at 0, so that increase() sees the first event. Counters
// show the record's totals, and so survive a restart. Scrapes run on another thread, and see
// what the daemon last passed in.
class Metrics {
 public:
  Metrics();
  ~Metrics();

  // Serves /metrics, and returns the address with the port that was taken.
  absl::StatusOr<HostPort> Serve(HostPort address);

  // Replaces the status that scrapes show.
  void Show(v1::RunStatus status);
  void OnDecisionSent(const v1::StepRecord& step, absl::Duration since_last_vote);

 private:
  class Collector;

  const std::shared_ptr<Collector> collector_;
  std::unique_ptr<PageServer> server_;
};

}  // namespace lockstep
