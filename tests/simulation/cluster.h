// The real state machine, model workers and a bad network, in one thread and on a false clock.
#pragma once

#include <deque>
#include <memory>

#include "tests/simulation/model_worker.h"

namespace lockstep::simulation {

// Whatever dies is restarted. Faults strike at random until the world has none left.
class Cluster {
 public:
  Cluster(World& world, int workers) : world_(world), slots_(workers) {}

  // False if the run never ends.
  bool RunToTheEnd();

 private:
  // Each end learns in its own time, or never, that it has broken.
  struct Connection {
    std::deque<v1::WorkerMessage> up;
    std::deque<v1::CoordinatorMessage> down;
    bool closed = false;      // Each end sees that once it has read all that is left.
    bool black_hole = false;  // Nothing more arrives.
  };

  struct Slot {
    std::unique_ptr<ModelWorker> worker;
    std::shared_ptr<Connection> connection;
    int frozen = 0;  // These three are in ticks.
    int silence = 0;
    std::optional<int> leaving;
  };

  void RunWorker(Slot& slot);
  void StrikeWorker(Slot& slot);
  void Listen(Slot& slot);
  void Send(Slot& slot, const v1::WorkerMessage& message);
  static void Disconnect(Slot& slot);
  static void Kill(Slot& slot);

  void RunCoordinator();
  bool CarryOutEffects();  // False if the coordinator dies on the way.
  void CheckBeforeStoring(const Writes& writes) const;
  void CheckBeforeSending(const v1::CoordinatorMessage& message) const;
  void KillCoordinator();

  template <typename Message>
  std::optional<Message> Receive(Connection& connection, std::deque<Message>& queue);

  World& world_;
  std::vector<Slot> slots_;
  uint64_t incarnations_ = 0;
  absl::Time now_ = absl::UnixEpoch();

  std::optional<Run> run_;
  int coordinator_frozen_ = 0;
  std::map<StreamId, std::shared_ptr<Connection>> streams_;
  StreamId last_stream_ = 0;
  bool ended_ = false;
};

}  // namespace lockstep::simulation
