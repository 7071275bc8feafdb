#include "cli/launcher/restart_policy.h"

#include "base/exit_code.h"
#include "job/job_file.h"

namespace lockstep {
namespace {

// Lockstep's programs exit with 0 to 3. Any other code, such as a sanitizer's, is a failure.
int KnownExitCode(const Children::Exit& exit) {
  return exit.code() > kExitDiverged ? kExitFailure : exit.code();
}

}  // namespace

void RestartPolicy::OnCoordinatorListening(const v1::FaultSpec& faults, int workers) {
  coordinator_ = Coordinator::kListening;
  has_listened_ = true;
  faults_ = faults;
  workers_needed_ = workers;
}

// The coordinator's exit code is the run's, with two exceptions that lead to a restart. It may have
// been killed. Or it may have drained: exited with 1 from a run that can go on, as after a SIGTERM.
void RestartPolicy::OnCoordinatorExit(const Children::Exit& exit, bool run_has_ended) {
  const bool drained = listening() && !exit.killed();
  coordinator_ = Coordinator::kNone;
  coordinator_was_killed_ = exit.killed();
  if (!exit.killed() && (exit.code() != kExitFailure || !has_listened_ || run_has_ended)) {
    exit_code_ = KnownExitCode(exit);
    return;
  }
  if (stop_signals_ > 0) return;
  wind_down_.reset();  // If the run has ended, the next coordinator reads that and gives the code.
  if (!drained && ++coordinator_restarts_ > faults_.max_restarts()) GiveUp(exit);
}

// The coordinator decides how long to bear with workers that have joined and told it their faults.
// The limit here is a looser one, for workers that crash or that it never sees.
void RestartPolicy::OnWorkerExit(const Children::Exit& exit, bool run_has_ended, absl::Time now) {
  --workers_running_;
  const bool has_joined = joined_.erase(exit.pid) > 0;
  if (exit.code() != kExitFailure || run_has_ended) {
    // If no coordinator is running, one must still be started, to give the run's exit code.
    if (coordinator_ != Coordinator::kNone && !wind_down_)
      wind_down_ = {now + kWindDown, KnownExitCode(exit)};
    return;
  }
  if (has_joined && !exit.killed()) return;
  const int64_t limit = (faults_.max_restarts() + int64_t{1}) * workers_needed_;
  if (++worker_restarts_ > limit && !wind_down_) GiveUp(exit);
}

bool RestartPolicy::OnStopSignal(int count, absl::Time now, bool patient) {
  stop_signals_ = count;
  if (count > 1 || !has_listened_) {
    exit_code_ = kExitFailure;
    return false;
  }
  const absl::Duration grace =
      patient ? absl::InfiniteDuration() : ToDuration(faults_.grace_period());
  if (!wind_down_) wind_down_ = {now + grace + kWindDown, kExitFailure};
  return true;
}

void RestartPolicy::OnTick(absl::Time now) {
  if (exit_code_ || !wind_down_) return;
  if (coordinator_ == Coordinator::kNone || now > wind_down_->deadline)
    exit_code_ = wind_down_->exit_code;
}

void RestartPolicy::GiveUp(const Children::Exit& exit) {
  gave_up_on_ = exit.Describe();
  exit_code_ = kExitFailure;
}

}  // namespace lockstep
