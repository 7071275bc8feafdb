// A simulated cluster, in one thread and on a simulated clock: the real core and effect executor,
// model workers, and a network that delays, repeats and loses messages.
#pragma once

#include <deque>
#include <memory>

#include "coordinator/core/effect_executor.h"
#include "tests/simulation/model_worker.h"

namespace lockstep::simulation {

// Faults strike at random until the world has none left, and any process that dies is restarted.
// The cluster is the target of the coordinator's effects, and may crash it before any one of them.
class Cluster final : private RecordWriter,
                      private WorkerTransport,
                      private Reporter,
                      private CheckpointFolders {
 public:
  // With pods, `workers` is a multiple of their size.
  Cluster(World& world, int workers);

  // Returns false if the run never ends.
  bool RunToTheEnd();

 private:
  // One stream. If it breaks, each end learns that in its own time, or never.
  struct Connection {
    std::deque<v1::WorkerMessage> up;  // To the coordinator.
    std::deque<v1::CoordinatorMessage> down;
    bool closed = false;      // Each end sees the close once it has read all that is left.
    bool black_hole = false;  // Nothing more arrives.
  };

  // The place of one worker, in which a new process is started when the last has died.
  struct Slot {
    std::unique_ptr<ModelWorker> worker;
    std::shared_ptr<Connection> connection;
    int frozen = 0;              // Ticks until the process runs again.
    int outage = 0;              // Ticks until a process may be started here.
    int silence = 0;             // Ticks since it heard from the coordinator.
    std::optional<int> leaving;  // Ticks since it was signalled to stop.
  };

  void StartWorker(Slot& slot);
  void RunWorker(Slot& slot);
  void StrikeWorker(Slot& slot);
  void Listen(Slot& slot);
  void SendUp(Slot& slot, const v1::WorkerMessage& message);
  static void Disconnect(Slot& slot);
  static void Kill(Slot& slot);

  void RunCoordinator();
  void ActAsOperator();
  void FinishBatch();
  // Returns whether the coordinator is still alive for its next effect.
  bool SurvivesToNextEffect();
  absl::Status Write(const Writes& writes) override;
  void Deliver(const Send& send) override;
  void HangUp(StreamId stream) override;
  void Report(const Effects& /*effects*/) override {}  // The simulation keeps no log.
  void StartPrune(const Prune& prune) override;
  void FinishPrune();
  void StartManifestWrite(const ManifestWrite& write) override;
  void StartInspection(const Inspection& inspection) override;
  void FinishInspections();
  void CheckBeforeStoring(const Writes& writes) const;
  void CheckBeforeLoading(const v1::Membership& next) const;
  void CheckPlacement(const v1::Membership& next);
  void CheckBeforeGivingUp(const Writes& writes);
  bool StateLives() const;  // In the memory of some workers, whole.
  void CountRareEvents(const Writes& writes);
  void CheckBeforeSending(const v1::CoordinatorMessage& message) const;
  void KillCoordinator();

  template <typename Message>
  std::optional<Message> Receive(Connection& connection, std::deque<Message>& queue);

  World& world_;
  const int good_slots_;  // Those that follow are of the pod without the data.
  std::vector<Slot> slots_;
  int tick_ = 0;
  uint64_t incarnations_ = 0;
  absl::Time now_ = absl::UnixEpoch();

  std::optional<Run> run_;
  int coordinator_frozen_ = 0;
  int crash_odds_ = 0;                   // In this batch, a crash precedes one effect in so many.
  bool intervening_ = false;             // In this batch. If its write is lost, so is the command.
  bool crashed_ = false;                 // The rest of this batch's effects are lost.
  std::vector<std::string> manifests_;   // Those that are being written.
  std::vector<Inspection> inspections_;  // Those that are under way.
  std::optional<Prune> prune_;           // One that has yet to list the folders.
  std::map<StreamId, std::shared_ptr<Connection>> streams_;
  StreamId last_stream_ = 0;
  bool ended_ = false;
  absl::Time ranks_freed_ = now_;  // When the last generation ended.
  bool was_split_ = false;         // True once a generation has had a group on several hosts.
};

}  // namespace lockstep::simulation
