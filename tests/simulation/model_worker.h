// A simulated worker. It speaks the real protocol, and its whole model is one hash of the updates
// that it has applied.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <random>
#include <set>
#include <string>
#include <vector>

#include "coordinator/core/memory_record.h"
#include "job/layout.h"
#include "worker/link/conversation.h"

namespace lockstep::simulation {

class ModelWorker;

inline constexpr double kRounding = 0x1p-10;  // What each replica adds to the loss.
inline constexpr char kPodWithoutData[] = "z";

// In a guarded world, these batches are garbage, and from the last on the data is of another kind.
inline constexpr int64_t kGarbageBatches[] = {7, 8};
inline constexpr int64_t kFirstBatchOfNewKind = 25;

// One part of the state.
struct Weights {
  int part = 0;
  uint64_t hash = 0;  // It is the same in all parts.
  int64_t updates = 0;
  int64_t last_step = 0;
  bool damaged = false;  // By a kick.

  // Fails the test unless the decision is the next update.
  void Apply(const v1::Decision& decision);
  bool operator==(const Weights&) const = default;
};

// What the processes of one schedule share. A schedule is one simulated run, fixed by its seed.
inline constexpr double kLossOfSecondSource = 7;

struct World {
  World(uint64_t seed, const std::string& job) : random(seed), record({job}) {}

  bool OneIn(int chances) { return random() % chances == 0; }
  // Like OneIn(), but each fault uses up one of `faults_left`, so that every run can end.
  bool Fault(int chances) { return !only_kills && Kills(chances); }
  bool Kills(int chances) {
    const bool strikes = faults_left > 0 && OneIn(chances);
    if (strikes) --faults_left;
    return strikes;
  }

  std::mt19937_64 random;
  int faults_left = 0;
  bool only_kills = false;  // No process freezes or has a fault of its own, and no message is lost.
  bool flaky_devices = false;  // A fault may also change a vote.
  bool bad_host = false;       // True until a worker has blamed its host. Two could end the run.
  bool lost_mount = false;     // True until a worker has had a lasting fault, of which one is safe.
  std::map<std::string, int> seen;  // How often rare things have happened.
  std::string cut_off;              // A host that no other reaches just now, if any.
  int micro = 0;                    // The micro-batch of the first decided step, which must stay.
  // If not 0, so many workers share each host for good, under a supervisor.
  // Otherwise each new process starts on one of three hosts.
  int pod_size = 0;
  // For so many ticks no good pod starts, while a further pod fails every checkup.
  int pull_ticks = 0;
  // The job has a guard to test. Losses then have a level, from which some batches stand out.
  bool guarded = false;
  // An operator sends each of these once, some time after the run has reached its step.
  std::map<int64_t, v1::CommandRequest> interventions;
  MemoryRecord record;
  std::set<const ModelWorker*> workers;  // Those that are alive.

  struct Shard {
    Weights weights;
    Axis turn;  // Among the writers of that part.
  };
  std::map<std::string, std::map<int, Shard>> shards;  // By folder, then writer.
  // Returns one part of a checkpoint. Fails the test unless each writer's turn at it is there.
  Weights ReadCheckpoint(const std::string& folder, int part);

  struct Generation {
    std::map<int, int64_t> rounds;  // By rank, the last round whose collectives it has entered.
    std::map<int64_t, std::string> decisions;  // By round, as the first rank heard them.
    std::map<int, Weights> transfers;          // By receiver.
    std::set<std::string> hosts;
    bool broken = false;  // A rank has closed its sockets.
  };
  std::map<uint64_t, Generation> generations;
};

class ModelWorker {
 public:
  ModelWorker(World& world, uint64_t incarnation, std::string host);
  ~ModelWorker();

  // Takes in a message, as worker/link/coordinator_link.cc would.
  void Hear(const v1::CoordinatorMessage& message);
  Conversation& conversation() { return conversation_; }

  // Does one piece of work, as worker/daemon.cc would, and returns the messages to send.
  std::vector<v1::WorkerMessage> Work();

  // Returns the part of the run's state that the worker holds, or would after the last decision.
  std::optional<int> PartHeld() const;
  bool is_healing() const { return phase_ != Phase::kIdle && assignment_.has_healing() && !ready_; }

 private:
  enum class Phase : uint8_t { kIdle, kListening, kReceiving, kComputing };

  void TakeCheckup(const v1::Checkup& checkup);
  void Begin(v1::Assignment assignment);
  void Take(const v1::CoordinatorMessage& answer);
  void TakeStock(const v1::CoordinatorMessage& dismissal);
  void WriteRescue();
  void Load();
  void Heal();
  void Receive();
  void Keep();
  v1::Ready& SayReady();
  void Decide(const v1::Decision& decision);
  template <typename Orders>
  void Obey(const Orders& orders);
  void Compute();
  void VoteForGuard(v1::Vote& vote) const;
  void Apply(const v1::Decision& decision);
  void FinishShard();
  v1::ShardReport WriteShard(const v1::CheckpointOrder& order, int writer,
                             const World::Shard& shard);
  void Fail(v1::Failure::Kind kind, bool lasting = false);
  void CloseSockets();
  v1::WorkerMessage& Say() { return said_.emplace_back(); }
  World::Generation& generation() { return world_.generations[conversation_.generation()]; }

  World& world_;
  const std::string host_;
  Conversation conversation_;
  std::vector<v1::WorkerMessage> said_;
  Phase phase_ = Phase::kIdle;
  v1::Assignment assignment_;
  v1::ParallelSpec layout_;
  Position position_;
  bool ready_ = false;  // It has said so in this generation.
  int micro_ = 0;
  v1::StepOrder order_;
  Weights weights_;
  std::optional<v1::Holding> holding_;  // Set while `weights_` are whole.
  std::optional<v1::Rescue> rescue_;
  v1::UpdateSize update_;  // Of the last update in this generation.
  struct Writing {
    v1::CheckpointOrder order;
    Weights weights;
    v1::UpdateSize update;
  };
  std::optional<Writing> writing_;
};

}  // namespace lockstep::simulation
