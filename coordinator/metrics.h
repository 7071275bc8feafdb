// The coordinator's Prometheus metrics. docs/commands.md lists them.
#pragma once

#include <map>
#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "base/command_line.h"
#include "coordinator/roster.h"
#include "proto/record.pb.h"

namespace lockstep {

// Every label value exists from the start, at 0, so that increase() sees the first event. Counters
// show the record's totals, and so survive a restart. Scrapes come on other threads.
class Metrics {
 public:
  explicit Metrics(int world_size);
  ~Metrics();

  // Serves /metrics, and returns the address with the port that was taken.
  absl::StatusOr<HostPort> Serve(HostPort address);

  void Show(const v1::RunState& state);
  void Show(const Roster& roster);
  void SetRecordBlocked(bool blocked);
  void OnDecisionSent(absl::Duration since_last_vote);

 private:
  class Collector;
  struct Server;

  const std::shared_ptr<Collector> collector_;
  std::unique_ptr<Server> server_;
};

}  // namespace lockstep
