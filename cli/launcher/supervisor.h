// Keeps a run's processes going on this machine, and shows its record as it grows.
#pragma once

#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "cli/launcher/children.h"
#include "cli/render/progress.h"
#include "coordinator/record/record.h"

namespace lockstep {

class Supervisor {
 public:
  struct Options {
    std::string job;
    RunFolder folder;
    std::vector<std::string> overrides;
    std::vector<std::string> coordinator_flags;
    std::string metrics_listen = "127.0.0.1:0";
    int standbys = 0;
  };

  explicit Supervisor(Options options) : options_(std::move(options)) {}

  // Returns the run's exit code.
  absl::StatusOr<int> Run();

 private:
  absl::Status StartWhatIsMissing();
  absl::Status NoticeListening();
  absl::Status FollowRecord();
  void KillWhatHangs();
  void OnSignal(int count);
  void OnCoordinatorExit(const Children::Exit& exit);
  void OnWorkerExit(const Children::Exit& exit);
  void GiveUp(const std::string& what);
  bool RunHasEnded() const;
  void WindDown(absl::Duration time, int exit_code);

  Options options_;
  Children children_;
  Progress progress_;

  pid_t coordinator_ = 0;  // 0 if none is running.
  bool listening_ = false;
  std::string listen_ = "127.0.0.1:0";  // Its successors take the same port.
  std::filesystem::file_time_type pulse_;
  absl::Time last_watch_;
  absl::Duration without_pulse_;
  bool coordinator_killed_ = false;  // The last one.
  int workers_ = 0;
  std::map<pid_t, absl::Duration> unjoined_;

  std::optional<Record> record_;  // Once a coordinator has listened.
  v1::JobSpec spec_;
  int64_t last_step_ = 0;
  int64_t last_event_ = 0;
  int64_t coordinator_restarts_ = 0;  // These two count from the last progress.
  int64_t worker_restarts_ = 0;

  int signals_ = 0;
  std::optional<std::pair<absl::Time, int>> wind_down_;  // With the exit code if that time comes.
  std::optional<int> exit_code_;
};

}  // namespace lockstep
