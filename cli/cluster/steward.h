// The first process of the coordinator's pod.
//
// The chart's pods belong to Deployments, which replace them with no back-off but never finish. The
// steward supplies the rest. It keeps a coordinator going, gives the run its workers' pods, takes
// them away when the run ends, and shows the outcome. It also applies a changed job, once `lockstep
// check` has passed it, so that a job that would be refused never stops a healthy run. Until then,
// and after a refusal, every coordinator goes on with the job in the record.
//
// An external run has no workers' pods, and the steward never ends it. Its ranks are the user's
// own, which may come again at any time, and must then find a coordinator.
#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "cli/cluster/release_objects.h"
#include "cli/launcher/children.h"
#include "cli/launcher/restart_pace.h"
#include "coordinator/record/record.h"
#include "rpc/health.h"

namespace lockstep {

// All that must outlive the pod is in the record and in the report. Not thread-safe.
class Steward {
 public:
  struct Options {
    std::filesystem::path job_file;  // Where the steward writes the job for its children.
    RunFolder folder;
    std::vector<std::string> coordinator_flags;
    std::string credentials;   // The folder for the chart's own Secret. Empty if there is none.
    std::string pod_template;  // Any text that changes with the pod's template.
    int max_restarts = 50;     // Of a coordinator that fails, since the last new step.
    Health* health = nullptr;
  };

  Steward(Options options, ReleaseObjects objects);

  // Returns after a stop signal, once the coordinator has drained. The end of the run does not end
  // it, since Kubernetes would only start it again.
  absl::StatusOr<int> Run();

 private:
  // The state of the coordinator's process.
  enum class Coordinator : uint8_t {
    kNone,
    kStarting,
    kServing,
    kLeaving,  // The steward has told it to stop, or the run has ended.
  };

  // What `lockstep check` has made of all that the user has applied.
  enum class Verdict : uint8_t { kUnchecked, kAccepted, kRefused };

  // These deal with Kubernetes.
  void Synchronise();
  absl::Status ReadCluster();
  absl::Status WriteCluster();
  void TakeOver(RunReport left);
  void OnNewRequest();
  std::string Request() const;
  std::string WantedJob() const;  // A checksum, as in RunReport::served_job.

  // These change the run's state.
  void BecomeStarting();
  void BecomeRunning();
  void BecomeEnded(const std::string& state, const std::string& message);
  bool EndIfTheRecordSaysSo();
  void ReviveIfAsked();  // By `lockstep rollback` or `lockstep set`.
  void Refuse(const std::string& why);
  void CountFailure(const std::string& what);

  // These deal with the children.
  absl::Status StartCoordinatorIfDue();
  absl::Status StartCheckIfDue();
  absl::StatusOr<pid_t> Start(const std::string& program, std::vector<std::string> words);
  void DismissCoordinator();
  void WatchCoordinator();
  void OnLine(const std::string& line);
  void OnCheckExit(const Children::Exit& exit);
  void OnCoordinatorExit(const Children::Exit& exit);

  bool is_running() const;
  bool has_ended() const;
  bool is_external() const;  // Asks about the job that is being served, or else the wanted one.
  bool job_differs() const { return report_.served_job != WantedJob(); }
  v1::RunState RecordedState() const;  // It is empty if the record cannot be read.

  const Options options_;
  const ReleaseObjects objects_;
  Children children_;

  std::optional<WantedRun> wanted_;  // Nothing is started until it has been read.
  RunReport report_;
  RunReport written_;  // As the last Synchronise() left it.
  // These two are of the job in the record.
  int recorded_ranks_ = 0;
  bool recorded_external_ = false;
  // True if the run has ended before a change was judged. It starts again if that is accepted.
  bool change_pending_ = false;
  bool just_stopped_ = false;  // By an operator, since the cluster was last read.
  absl::Time synchronised_ = absl::InfinitePast();
  absl::Time record_read_ = absl::InfinitePast();
  std::string cluster_error_;  // The last one, so that it is logged once.

  Coordinator coordinator_ = Coordinator::kNone;
  pid_t coordinator_pid_ = 0;
  // The checksum of the job that a starting coordinator brings. Empty if it takes the record's.
  std::string new_job_;
  std::string last_of_coordinator_;  // What it has last said.
  RestartPace coordinator_pace_;

  Verdict verdict_ = Verdict::kUnchecked;
  pid_t check_pid_ = 0;
  std::string last_of_check_;
  RestartPace check_pace_;

  int failures_ = 0;
  int64_t steps_at_failure_ = 0;
  bool stopping_ = false;
};

}  // namespace lockstep
