// A worker's conversation with the coordinator.
#pragma once

#include <condition_variable>
#include <deque>
#include <memory>
#include <mutex>
#include <optional>
#include <thread>
#include <vector>

#include "absl/status/statusor.h"
#include "worker/channel.h"
#include "worker/collectives/group.h"

namespace lockstep {

// The training thread makes all the calls. Two more threads read the stream and send heartbeats,
// so a long step never looks like a dead worker.
//
// When the run ends, or the coordinator is lost, every wait fails with CANCELLED and the watched
// groups are aborted. If the training thread has not come for the outcome a few seconds later, the
// process exits without it.
class CoordinatorLink final : public Rendezvous {
 public:
  // Joins. `outage` is how long the coordinator may be silent until the job says otherwise.
  CoordinatorLink(std::unique_ptr<Channel> channel, absl::Duration outage);
  ~CoordinatorLink() override;

  absl::StatusOr<v1::Assignment> AwaitAssignment();

  void Publish(const std::string& key, const std::string& value) override;
  absl::StatusOr<std::string> Await(const std::string& key) override;

  // Returns the first step.
  absl::StatusOr<v1::StepOrder> ReportReady(const std::string& device);
  absl::StatusOr<v1::Decision> Submit(const v1::Vote& vote);
  void ReportShard(const v1::Shard& shard);
  void ReportFailure(const absl::Status& failure);
  absl::StatusOr<v1::Finish> AwaitFinish();  // Fails if the coordinator was lost.

  // For the heartbeats.
  void SetProgress(int64_t step, v1::Phase phase);

  // Takes part ownership: another thread may abort the group at any time.
  void Watch(std::shared_ptr<Group> group);

 private:
  void Send(v1::WorkerMessage message);
  absl::StatusOr<v1::CoordinatorMessage> Receive(v1::CoordinatorMessage::KindCase kind);
  void ReadMessages();
  void SendHeartbeats();
  void EndLocked(absl::StatusOr<v1::Finish> finish);
  std::string EndingLocked() const;

  const std::unique_ptr<Channel> channel_;

  std::mutex mutex_;  // Guards all below.
  std::condition_variable inbox_changed_;
  std::condition_variable pace_changed_;
  std::deque<v1::CoordinatorMessage> inbox_;
  std::optional<absl::StatusOr<v1::Finish>> finish_;
  bool finish_taken_ = false;
  uint64_t generation_ = 0;
  v1::Heartbeat progress_;
  std::vector<std::shared_ptr<Group>> groups_;
  absl::Duration heartbeat_period_ = absl::Seconds(1);
  absl::Duration outage_;
  absl::Duration silence_;  // Counted in heartbeats, so that our own stalls do not count.

  std::thread reader_;
  std::thread heart_;
};

}  // namespace lockstep
