// What the daemon drives: messages and time go in, and effects come out. Run is the state machine
// for Lockstep's own workers, and ExternalRun the one for another program's ranks.
#pragma once

#include <optional>
#include <string>

#include "absl/status/status.h"
#include "absl/time/time.h"
#include "coordinator/core/effects.h"
#include "proto/operator.pb.h"

namespace lockstep {

// It has no I/O, clock, threads or randomness, so the same inputs always give the same effects. Its
// only read is of recorded steps, through the caller's StepReader. It is not thread-safe. The
// caller repeats: Tick(), any number of On...() calls, Advance(), and ExecuteEffects(), which must
// succeed before the next input.
class StateMachine {
 public:
  StateMachine() = default;
  StateMachine(const StateMachine&) = delete;
  StateMachine& operator=(const StateMachine&) = delete;
  virtual ~StateMachine() = default;

  // Sets the time of the inputs that follow. Call it at least every RunClock::kLongestTick.
  virtual void Tick(absl::Time wall_time) = 0;

  virtual void OnMessage(StreamId stream, const v1::WorkerMessage& message) = 0;
  virtual void OnStreamClosed(StreamId stream) = 0;
  virtual absl::Status OnCommand(v1::CommandRequest::Kind kind) = 0;
  // `lockstep set` or `lockstep rollback`. A run that has ended keeps it for its next start.
  virtual absl::Status OnIntervention(const v1::CommandRequest& request) = 0;
  // The operator who resumes the run has edited the job file, which is not read until a restart.
  virtual void OnEditsIgnored(const std::string& warning) = 0;
  virtual void OnRecordRestored(const std::string& how) = 0;
  // The coordinator was signalled to stop. It drains and exits, and its workers wait for the next.
  // A `patient` drain has no `faults.grace_period` to keep.
  virtual void OnStopSignal(bool patient) = 0;

  // Does whatever the inputs and the time have made due, and returns all effects since the last
  // call. They include every stored message that has changed.
  virtual Effects Advance() = 0;

  // Once this is set, the caller executes the last effects and exits with the outcome. After a stop
  // signal that happens in any phase, since the run goes on without this process.
  virtual const std::optional<v1::Finish>& exit() const = 0;

  virtual bool has_ended() const = 0;
  virtual const v1::ResolvedJob& job() const = 0;
  virtual v1::RunStatus Status() const = 0;
};

}  // namespace lockstep
