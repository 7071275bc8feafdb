// Keeps a run's coordinator and workers going on this machine, and shows the run's progress.
#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "cli/launcher/children.h"
#include "cli/launcher/hang_detector.h"
#include "cli/launcher/restart_policy.h"
#include "cli/render/progress.h"
#include "coordinator/record/record.h"

namespace lockstep {

// The Supervisor does the I/O: it starts and signals processes, and reads the run folder. It leaves
// the decisions to RestartPolicy and HangDetector. It makes no RPC, and learns of steps from the
// record.
class Supervisor {
 public:
  struct Options {
    std::string job;  // The path of the job file.
    RunFolder folder;
    std::vector<std::string> overrides;          // Each is a KEY=VALUE for --set.
    std::vector<std::string> coordinator_flags;  // These are passed on as they are.
    std::string metrics_listen = "127.0.0.1:0";
    int standbys = 0;
  };

  explicit Supervisor(Options options);

  // Returns the run's exit code. It takes over the process's stop signals, so call it only once.
  absl::StatusOr<int> Run();

 private:
  absl::Status StartMissingProcesses();
  absl::Status StartCoordinator();
  absl::Status CheckWhetherListening();
  absl::Status FollowRecord();
  void OnStopSignal(int count);
  void OnExit(const Children::Exit& exit);
  void KillHungProcesses();
  bool RunHasEnded() const;

  Options options_;
  Children children_;
  Progress progress_;
  RestartPolicy policy_;
  HangDetector hang_detector_;

  pid_t coordinator_ = 0;  // It is 0 while no coordinator is running.
  // The first coordinator takes a free port. Later ones take the same, so that workers find them.
  std::string listen_ = "127.0.0.1:0";
  std::filesystem::file_time_type lock_touched_;  // A working coordinator keeps touching its lock.

  // These are set once the first coordinator listens.
  std::optional<Record> record_;
  v1::JobSpec spec_;
  int64_t last_step_ = 0;   // The newest step that was shown.
  int64_t last_event_ = 0;  // The id of the newest event that was handled.
};

}  // namespace lockstep
