// The record's events, which tell people what happened to a run apart from its steps. An event
// changes nothing, and `lockstep history --events` lists them.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "coordinator/core/clock.h"
#include "coordinator/core/effects.h"
#include "coordinator/core/guard.h"
#include "coordinator/core/membership.h"
#include "coordinator/core/step_log.h"
#include "coordinator/core/verdict.h"

namespace lockstep {

class EventLog {
 public:
  // Restores the counts from `stored`. The other arguments must outlive the log, which reads them
  // to stamp each event with its time, generation and step.
  EventLog(const v1::JobSpec& spec, const RunClock& clock, const Membership& members,
           const StepLog& steps, const v1::RunState& stored);

  // Writes the totals of events and recoveries, the last loss of a holder, and the last resize.
  void SaveTo(v1::RunState& state) const;
  // Moves the events and notices since the last call into `effects`.
  void MoveTo(Effects& effects);

  // Returns the new event so that the caller can add to it. The next event invalidates it.
  v1::Event& Add(v1::Event::Kind kind, std::string_view message, v1::Cause cause = v1::CAUSE_NONE);
  // Adds a line for the log that is not kept in the record.
  void AddNotice(std::string notice) { notices_.push_back(std::move(notice)); }

  // `how` continues a sentence that begins with the member's name, as in "is gone".
  void AddWorkerLost(const Member& member, v1::Cause cause, const std::string& how);
  // All ranks are ready on `device`. That is the run's start, or with a cause the end of a
  // recovery. It is also a resize, if they are not as many as were ready last.
  void AddRanksReady(const std::string& device, v1::Cause cause);
  v1::Event& AddRecovery(v1::Cause cause, v1::Source source, const std::string& how);
  // Requires that the step log has just returned `verdict`. Ordinary steps make no event.
  void AddVerdict(const Verdict& verdict);
  void AddFinding(const Finding& finding, int64_t step);
  // Requires that the step log has just gone back. `passed_over` may be empty.
  void AddRollback(std::string_view by_whom, int64_t last_superseded,
                   const v1::BatchRange& passed_over);
  // Suggests bf16, once, if `decision` skips a step whose forward pass overflowed in fp16.
  void AdviseOnSkip(const v1::Decision& decision);

  bool HasHappened(v1::Event::Kind kind) const { return totals_.events().contains(kind); }
  int64_t CountOf(v1::Event::Kind kind) const { return lockstep::CountOf(kind, totals_); }
  // The replicas that were ready last, or the job's if none have been.
  int last_replicas() const { return ReplicasOrAll(spec_.parallel(), shrunk_to_); }

 private:
  void AddResize();

  const v1::JobSpec& spec_;
  const RunClock& clock_;
  const Membership& members_;
  const StepLog& steps_;

  v1::Totals totals_;                   // Only the counts of events are set.
  std::optional<v1::Event> last_loss_;  // The status shows it until new ranks are ready.
  int shrunk_to_;
  bool suggested_bf16_ = false;
  std::vector<v1::Event> events_;
  std::vector<std::string> notices_;
};

}  // namespace lockstep
