#include "tests/simulation/cluster.h"

#include <algorithm>

#include "base/testing.h"

namespace lockstep::simulation {
namespace {

constexpr absl::Duration kTick = absl::Milliseconds(50);
constexpr int kMostTicks = 20'000;
// In ticks, for a heartbeat_timeout and a grace_period of 2s.
constexpr int kHeartbeatPeriod = 10;
constexpr int kPatience = 30;
constexpr int kGracePeriod = 40;
constexpr int kLongestFreeze = 80;

bool StaysFrozen(int& ticks) { return std::exchange(ticks, std::max(ticks - 1, 0)) > 0; }

}  // namespace

bool Cluster::RunToTheEnd() {
  for (int tick = 0; tick < kMostTicks && !ended_ && !testing::Test::HasFailure(); ++tick) {
    now_ += kTick;
    if (world_.Fault(1000)) {
      KillCoordinator();
      std::ranges::for_each(slots_, Kill);
    }
    for (Slot& slot : slots_) RunWorker(slot);
    RunCoordinator();
  }
  return ended_;
}

// A message may be late, or come twice.
template <typename Message>
std::optional<Message> Cluster::Receive(Connection& connection, std::deque<Message>& queue) {
  if (queue.empty() || connection.black_hole || world_.OneIn(4)) return std::nullopt;
  if (world_.OneIn(30)) return queue.front();
  Message message = std::move(queue.front());
  queue.pop_front();
  return message;
}

void Cluster::RunWorker(Slot& slot) {
  if (slot.worker == nullptr && world_.OneIn(10))
    slot.worker = std::make_unique<ModelWorker>(world_, ++incarnations_);
  if (slot.worker != nullptr) StrikeWorker(slot);
  if (slot.worker == nullptr || StaysFrozen(slot.frozen)) return;
  if (slot.leaving && ++*slot.leaving > kGracePeriod) return Kill(slot);

  if (slot.connection == nullptr && run_ && world_.OneIn(3)) {
    slot.connection = streams_[++last_stream_] = std::make_shared<Connection>();
    slot.silence = 0;
    for (const v1::WorkerMessage& message : slot.worker->conversation().Open()) Send(slot, message);
  }
  if (slot.connection != nullptr) Listen(slot);
  if (slot.worker == nullptr) return;
  for (const v1::WorkerMessage& message : slot.worker->Work()) Send(slot, message);
}

void Cluster::StrikeWorker(Slot& slot) {
  if (world_.Fault(400)) return Kill(slot);
  if (world_.Fault(400)) slot.frozen = static_cast<int>(world_.random() % kLongestFreeze);
  if (!slot.leaving && world_.Fault(400)) {
    slot.leaving = 0;
    v1::WorkerMessage message;
    message.mutable_leaving();
    Send(slot, slot.worker->conversation().Say(message));
  }
  if (slot.connection == nullptr) return;
  Connection& connection = *slot.connection;
  if (world_.Fault(400)) connection.black_hole = true;
  if (world_.Fault(200)) {  // What was sent last is lost.
    connection.up.resize(world_.random() % (connection.up.size() + 1));
    connection.down.resize(world_.random() % (connection.down.size() + 1));
    connection.closed = true;
  }
}

void Cluster::Listen(Slot& slot) {
  Connection& connection = *slot.connection;
  while (const std::optional<v1::CoordinatorMessage> message =
             Receive(connection, connection.down)) {
    if (message->has_finish()) return Kill(slot);
    slot.silence = 0;
    slot.worker->conversation().Hear(*message);
  }
  if ((connection.closed && connection.down.empty()) || ++slot.silence > kPatience)
    return Disconnect(slot);
  if (absl::ToUnixMillis(now_) / absl::ToInt64Milliseconds(kTick) % kHeartbeatPeriod != 0) return;
  v1::WorkerMessage heartbeat;
  heartbeat.mutable_heartbeat();
  Send(slot, slot.worker->conversation().Say(heartbeat));
}

void Cluster::Send(Slot& slot, const v1::WorkerMessage& message) {
  if (slot.connection != nullptr && !slot.connection->closed)
    slot.connection->up.push_back(message);
}

void Cluster::Disconnect(Slot& slot) {
  if (slot.connection != nullptr) std::exchange(slot.connection, nullptr)->closed = true;
}

void Cluster::Kill(Slot& slot) {
  Disconnect(slot);
  slot = {};
}

void Cluster::RunCoordinator() {
  if (!run_ && world_.OneIn(10)) run_.emplace(world_.record.Open(), now_);
  if (world_.Fault(400)) coordinator_frozen_ = static_cast<int>(world_.random() % kLongestFreeze);
  if (!run_ || StaysFrozen(coordinator_frozen_)) return;

  run_->Tick(now_);
  if (world_.Fault(400)) run_->OnStopSignal();
  for (auto next = streams_.begin(); next != streams_.end();) {
    const auto entry = next++;
    Connection& connection = *entry->second;
    while (const std::optional<v1::WorkerMessage> message = Receive(connection, connection.up))
      run_->OnMessage(entry->first, *message);
    if (!connection.closed || !connection.up.empty() || connection.black_hole) continue;
    run_->OnStreamClosed(entry->first);
    streams_.erase(entry);
  }
  if (!CarryOutEffects()) return KillCoordinator();
  if (!run_->exit()) return;
  ended_ = run_->state().has_finish();
  KillCoordinator();
}

bool Cluster::CarryOutEffects() {
  const Effects effects = run_->TakeEffects();
  const auto dies = [&] {
    return world_.Fault(effects.writes.state || !effects.manifests.empty() ? 150 : 2000);
  };
  if (dies()) return false;
  CheckBeforeStoring(effects.writes);
  world_.record.Write(effects.writes);
  for (const auto& [to, message] : effects.sends) {
    CheckBeforeSending(message);
    for (const StreamId id : to) {
      if (dies()) return false;
      const auto found = streams_.find(id);
      if (found == streams_.end() || found->second->closed) continue;
      found->second->down.push_back(message);
      found->second->closed = message.has_finish();
    }
  }
  for (const StreamId id : effects.hang_ups) {
    if (streams_.contains(id)) streams_[id]->closed = true;
  }
  if (effects.prune) {
    std::erase_if(world_.shards, [&](const auto& entry) {
      return !effects.prune->keep.contains(entry.first.substr(entry.first.rfind('/') + 1));
    });
  }
  if (dies()) return false;
  for (const auto& [name, manifest] : effects.manifests)
    run_->OnManifestWritten(
        name, world_.Fault(20) ? absl::UnavailableError("disk full") : absl::OkStatus());
  return effects.manifests.empty() || CarryOutEffects();
}

// The scaler moves only with a new step, by the policy, from the newest state that it ever had.
void Cluster::CheckBeforeStoring(const Writes& writes) const {
  if (!writes.state) return;
  const Run::Setup& stored = world_.record.stored();
  const Scaler scaler(stored.job.spec().loss_scale(), stored.job.spec().precision());
  v1::ScalerState expected =
      stored.state.has_head() ? stored.state.head().scaler() : scaler.Initial();
  if (writes.step) {
    EXPECT_EQ(writes.step->decision().loss_scale(), expected.scale());
    expected = writes.step->decision().apply() ? scaler.AfterCleanStep(expected)
                                               : scaler.AfterOverflow(expected);
  }
  EXPECT_TRUE(writes.state->head().scaler().SerializeAsString() == expected.SerializeAsString())
      << "the scaler went back";
}

void Cluster::CheckBeforeSending(const v1::CoordinatorMessage& message) const {
  v1::Decision decision = message.decision();
  if (!decision.apply() && decision.reason() == v1::SKIP_REASON_NONE) return;
  decision.clear_round();
  decision.clear_checkpoint();
  decision.clear_next();
  const auto row = world_.record.steps().find(decision.step());
  EXPECT_TRUE(row != world_.record.steps().end() &&
              row->second.decision().SerializeAsString() == decision.SerializeAsString())
      << "the decision on step " << decision.step() << " is not in the record";
}

void Cluster::KillCoordinator() {
  run_.reset();
  for (const auto& [id, connection] : std::exchange(streams_, {})) connection->closed = true;
}

}  // namespace lockstep::simulation
