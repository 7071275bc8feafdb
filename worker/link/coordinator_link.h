// Carries a worker's conversation with the coordinator, over as many streams as it takes.
#pragma once

#include <atomic>
#include <condition_variable>
#include <memory>
#include <mutex>
#include <optional>
#include <thread>
#include <vector>

#include "absl/status/statusor.h"
#include "base/net.h"
#include "worker/collectives/group.h"
#include "worker/link/channel.h"
#include "worker/link/conversation.h"

namespace lockstep {

// The training thread makes the calls. One more thread connects and reads, and another keeps time
// and sends heartbeats, so a long step never looks like a dead worker.
//
// When a generation ends, every wait in it fails with CANCELLED and the watched groups are aborted.
// When the run ends and the training thread has not come for the outcome a few seconds later, the
// process exits without it.
class CoordinatorLink final : public Rendezvous {
 public:
  // `outage` is how long the coordinator may be silent until the job says otherwise. Once `signals`
  // is not 0, the worker asks to leave.
  CoordinatorLink(HostPort coordinator, ClientCredentials credentials, absl::Duration outage,
                  const std::atomic<int>& signals);
  ~CoordinatorLink() override;

  // Begins a generation. Nothing, once the worker's part in the run is over.
  std::optional<v1::Assignment> AwaitAssignment();

  void Publish(const std::string& key, const std::string& value) override;
  absl::StatusOr<std::string> Await(const std::string& key) override;
  bool GenerationIsOver() override;

  void ReportReady(int64_t round, const std::string& device,
                   const std::optional<v1::GpuChoices>& gpu_choices = std::nullopt);
  absl::StatusOr<v1::Order> AwaitOrder();
  absl::StatusOr<v1::Decision> Submit(const v1::Vote& vote);
  void ReportShard(const v1::ShardReport& report);  // From any thread.
  void ReportFailure(v1::Failure::Kind kind, std::string_view message);
  v1::Finish AwaitFinish();

  // For the heartbeats.
  void SetProgress(int64_t step, v1::Phase phase);

  // Takes part ownership: another thread may abort the group at any time until ReleaseGroups().
  void Watch(std::shared_ptr<Group> group);
  void ReleaseGroups();  // Aborts them too.

 private:
  void Send(v1::WorkerMessage message);
  // Requires `send_mutex_`. `lock` holds `mutex_`.
  void UnlockAndWrite(std::unique_lock<std::mutex> lock, v1::WorkerMessage message);
  absl::StatusOr<v1::CoordinatorMessage> AwaitAnswer();
  void AbortGroupsIfOver();  // Requires `groups_mutex_`.

  void ReadStreams();
  absl::Status ReadOneStream();  // Returns why it ended.
  bool Running();
  void Hear(const v1::CoordinatorMessage& message);

  void KeepTime();
  void EnforceDeadlinesLocked(absl::Duration tick);
  void SendHeartbeat();
  void GiveUpLocked(std::string why, v1::Outcome outcome = v1::OUTCOME_FAILED);

  const HostPort coordinator_;
  const ClientCredentials credentials_;
  const std::atomic<int>& signals_;
  std::atomic<int> lookups_ = 0;  // Calls of Await that have yet to be answered.

  // Sends and aborts may block, so each has a lock of its own, which comes before `mutex_`.
  std::mutex send_mutex_;
  std::mutex groups_mutex_;
  std::vector<std::shared_ptr<Group>> groups_;

  std::mutex mutex_;  // Guards all below.
  std::condition_variable changed_;
  std::condition_variable ended_;  // The clock's thread waits here, and no message wakes it.
  Conversation conversation_;
  std::shared_ptr<Channel> channel_;  // Null between streams.
  std::optional<v1::FaultSpec> faults_;
  std::optional<v1::Finish> finish_;
  std::string last_error_;
  bool finish_taken_ = false;
  bool said_leaving_ = false;
  v1::Heartbeat progress_;
  absl::Duration outage_;
  // These count ticks, so that our own stalls do not count.
  absl::Duration silence_, stream_silence_, since_signal_;

  std::thread reader_;
  std::thread clock_;
};

}  // namespace lockstep
