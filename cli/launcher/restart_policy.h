// Decides which processes `lockstep train` starts again, and when it exits and with which code.
#pragma once

#include <cstdint>
#include <optional>
#include <set>
#include <string>

#include "absl/time/time.h"
#include "cli/launcher/children.h"
#include "proto/job.pb.h"

namespace lockstep {

// This class does no I/O and reads no clock. The Supervisor reports what happens, and asks what to
// do. Not thread-safe.
class RestartPolicy {
 public:
  // Once the run is over for one process, the others have this long to say why and exit.
  static constexpr absl::Duration kWindDown = absl::Seconds(5);

  // `faults` apply until a coordinator listens, and so tells the job's own.
  explicit RestartPolicy(v1::FaultSpec faults) : faults_(std::move(faults)) {}

  void OnCoordinatorStarted() { coordinator_ = Coordinator::kStarting; }
  // `workers` is how many workers the run needs, with its standbys.
  void OnCoordinatorListening(const v1::FaultSpec& faults, int workers);
  void OnWorkerStarted() { ++workers_running_; }
  void OnWorkerJoined(pid_t pid) { joined_.insert(pid); }

  // A step or a checkpoint was recorded, so earlier restarts no longer count against the limit.
  void OnProgress() { coordinator_restarts_ = worker_restarts_ = 0; }

  // `run_has_ended` is whether the record says that the run is over.
  void OnCoordinatorExit(const Children::Exit& exit, bool run_has_ended);
  void OnWorkerExit(const Children::Exit& exit, bool run_has_ended, absl::Time now);

  // `count` is the number of stop signals so far. Returns true if the children are to be asked to
  // stop after a checkpoint. Otherwise the launcher exits at once. If `patient`, it waits for that
  // checkpoint however long it takes.
  bool OnStopSignal(int count, absl::Time now, bool patient = false);

  // Ends a wind-down when the coordinator has gone or the time is up.
  void OnTick(absl::Time now);

  bool ShouldStartCoordinator() const { return !wind_down_ && coordinator_ == Coordinator::kNone; }
  bool ShouldStartWorker() const { return !wind_down_ && workers_running_ < workers_needed_; }

  // True if a new coordinator need not wait for its predecessor's workers, since none is alive.
  bool EarlierWorkersAreGone() const {
    return !has_listened_ || (coordinator_was_killed_ && workers_running_ == 0);
  }

  bool listening() const { return coordinator_ == Coordinator::kListening; }
  bool winding_down() const { return wind_down_.has_value(); }
  int stop_signals() const { return stop_signals_; }

  // The launcher exits once this has a value.
  std::optional<int> exit_code() const { return exit_code_; }

  // Describes the exit that went over faults.max_restarts. Empty if none has.
  const std::string& gave_up_on() const { return gave_up_on_; }

 private:
  enum class Coordinator { kNone, kStarting, kListening };

  // During a wind-down nothing is started, and the launcher waits for the coordinator to exit.
  struct WindDown {
    absl::Time deadline;
    int exit_code;  // It applies only if the coordinator gives none.
  };

  void GiveUp(const Children::Exit& exit);

  v1::FaultSpec faults_;
  Coordinator coordinator_ = Coordinator::kNone;
  bool has_listened_ = false;            // True once any coordinator has listened.
  bool coordinator_was_killed_ = false;  // True if a signal ended the previous coordinator.
  int workers_needed_ = 0;
  int workers_running_ = 0;
  std::set<pid_t> joined_;

  // These count the restarts since the run last made progress.
  int64_t coordinator_restarts_ = 0;
  int64_t worker_restarts_ = 0;

  int stop_signals_ = 0;
  std::optional<WindDown> wind_down_;
  std::optional<int> exit_code_;
  std::string gave_up_on_;
};

}  // namespace lockstep
