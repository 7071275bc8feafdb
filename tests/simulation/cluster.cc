#include "tests/simulation/cluster.h"

#include <algorithm>

#include "absl/strings/match.h"
#include "base/error.h"
#include "base/testing.h"
#include "coordinator/core/names.h"

namespace lockstep::simulation {
namespace {

constexpr absl::Duration kTick = absl::Milliseconds(50);
constexpr int kMostTicks = 20'000;
// These four are in ticks, and suit a job whose heartbeat_timeout and grace_period are 2s.
constexpr int kHeartbeatPeriod = 10;
constexpr int kPatience = 30;
constexpr int kGracePeriod = 40;
constexpr int kLongestFreeze = 80;
constexpr int kLongestOutage = 150;

bool StaysFrozen(int& ticks) { return std::exchange(ticks, std::max(ticks - 1, 0)) > 0; }

// Such a run is started again, as Kubernetes would.
bool RanOutOfRestarts(const v1::RunState& state) {
  return absl::StrContains(state.finish().message(), "faults.max_restarts");
}

}  // namespace

Cluster::Cluster(World& world, int workers)
    : world_(world),
      good_slots_(workers),
      slots_(workers + (world.pull_ticks > 0 ? world.pod_size : 0)) {}

bool Cluster::RunToTheEnd() {
  for (; tick_ < kMostTicks && !ended_ && !testing::Test::HasFailure(); ++tick_) {
    now_ += kTick;
    if (world_.Kills(1000)) {  // The whole cluster loses power.
      KillCoordinator();
      std::ranges::for_each(slots_, Kill);
    }
    if (world_.Fault(300))
      world_.cut_off = std::string(1, static_cast<char>('a' + world_.random() % 3));
    if (world_.OneIn(100)) world_.cut_off.clear();
    if (prune_ && world_.OneIn(10)) FinishPrune();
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

void Cluster::StartWorker(Slot& slot) {
  const auto start_on = [&](std::string host) {
    slot.worker = std::make_unique<ModelWorker>(world_, ++incarnations_, std::move(host));
  };
  const auto letter = [](uint64_t number) {
    return std::string(1, static_cast<char>('a' + number));
  };
  const int64_t index = &slot - slots_.data();
  if (world_.pod_size == 0) {
    if (world_.OneIn(10)) start_on(letter((incarnations_ + 1) % 3));
  } else if (index >= good_slots_) {
    if (tick_ < world_.pull_ticks) start_on(kPodWithoutData);
  } else if (tick_ >= world_.pull_ticks) {
    start_on(letter(index / world_.pod_size));
  }
}

void Cluster::RunWorker(Slot& slot) {
  if (slot.worker == nullptr && !StaysFrozen(slot.outage)) StartWorker(slot);
  if (slot.worker != nullptr) StrikeWorker(slot);
  if (slot.worker == nullptr || StaysFrozen(slot.frozen)) return;
  if (slot.leaving && ++*slot.leaving > kGracePeriod) return Kill(slot);

  if (slot.connection == nullptr && run_ && world_.OneIn(3)) {
    slot.connection = streams_[++last_stream_] = std::make_shared<Connection>();
    slot.silence = 0;
    for (const v1::WorkerMessage& message : slot.worker->conversation().Open())
      SendUp(slot, message);
  }
  if (slot.connection != nullptr) Listen(slot);
  if (slot.worker == nullptr) return;
  for (const v1::WorkerMessage& message : slot.worker->Work()) SendUp(slot, message);
}

void Cluster::StrikeWorker(Slot& slot) {
  const bool healing = slot.worker->is_healing();
  if (world_.Kills(healing ? 60 : 400)) {
    const v1::RunState& state = world_.record.stored().state;
    if (healing) ++world_.seen["killed_while_healing"];
    if (state.guard().has_inquiry()) ++world_.seen["worker_killed_in_diagnosis"];
    if (state.recovering() == v1::CAUSE_ROLLBACK) ++world_.seen["worker_killed_in_rollback"];
    Kill(slot);
    if (world_.OneIn(2)) slot.outage = static_cast<int>(world_.random() % kLongestOutage);
    return;
  }
  if (world_.Fault(400)) slot.frozen = static_cast<int>(world_.random() % kLongestFreeze);
  if (!slot.leaving && world_.Fault(400)) {
    slot.leaving = 0;
    v1::WorkerMessage message;
    message.mutable_leaving();
    SendUp(slot, slot.worker->conversation().Say(message));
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
    slot.worker->Hear(*message);
  }
  if ((connection.closed && connection.down.empty()) || ++slot.silence > kPatience)
    return Disconnect(slot);
  if (absl::ToUnixMillis(now_) / absl::ToInt64Milliseconds(kTick) % kHeartbeatPeriod != 0) return;
  v1::WorkerMessage heartbeat;
  heartbeat.mutable_heartbeat();
  SendUp(slot, slot.worker->conversation().Say(heartbeat));
}

void Cluster::SendUp(Slot& slot, const v1::WorkerMessage& message) {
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
  if (!run_ && world_.OneIn(10)) {
    Run::Setup setup = world_.record.Open();
    if (RanOutOfRestarts(setup.state)) setup.state.clear_finish();
    if (world_.pod_size > 0) setup.hosts = static_cast<int>(slots_.size()) / world_.pod_size;
    run_.emplace(setup, now_);
  }
  if (world_.Fault(400)) coordinator_frozen_ = static_cast<int>(world_.random() % kLongestFreeze);
  if (!run_ || StaysFrozen(coordinator_frozen_)) return;

  run_->Tick(now_);
  if (world_.Fault(400)) run_->OnStopSignal(/*patient=*/world_.OneIn(2));
  if (world_.OneIn(50)) run_->OnStorageSeen(/*usable=*/!world_.Fault(4));
  for (auto next = streams_.begin(); next != streams_.end();) {
    const auto entry = next++;
    Connection& connection = *entry->second;
    while (const std::optional<v1::WorkerMessage> message = Receive(connection, connection.up))
      run_->OnMessage(entry->first, *message);
    if (!connection.closed || !connection.up.empty() || connection.black_hole) continue;
    run_->OnStreamClosed(entry->first);
    streams_.erase(entry);
  }
  if (world_.guarded) ActAsOperator();
  FinishBatch();
  if (!crashed_ && !run_->exit()) return;
  ended_ = !crashed_ && run_->phase() == RunPhase::kEnded &&
           !RanOutOfRestarts(world_.record.stored().state);
  KillCoordinator();
}

void Cluster::ActAsOperator() {
  const v1::RunState& state = world_.record.stored().state;
  if (state.paused() && world_.OneIn(20)) {
    EXPECT_OK(run_->OnCommand(v1::CommandRequest::KIND_RESUME));
  }
  intervening_ = false;
  if (world_.interventions.empty()) return;
  const auto& [step, request] = *world_.interventions.begin();
  const int64_t late = state.head().decision().step() - step;
  intervening_ = late >= 3 || (late >= 0 && world_.OneIn(4));
  if (!intervening_) return;
  EXPECT_OK(run_->OnIntervention(request));
}

void Cluster::FinishBatch() {
  for (const std::string& name : std::exchange(manifests_, {}))
    run_->OnManifestWritten(name, world_.Fault(20) ? PassingError("disk full") : absl::OkStatus());
  if (!inspections_.empty() && world_.OneIn(2)) FinishInspections();
  const Effects effects = run_->Advance();
  // Most batches only answer heartbeats. The crashes are saved for those that change something.
  crash_odds_ = effects.writes.empty() && effects.manifests.empty() ? 2000 : 150;
  if (effects.writes.membership) crash_odds_ = 50;
  if (intervening_ || effects.writes.job || effects.writes.supersede_from)
    crash_odds_ = world_.guarded ? 10 : 50;
  // The only error is that of a write that a crash prevented.
  ExecuteEffects(effects,
                 {.record = *this, .workers = *this, .reporter = *this, .checkpoints = *this})
      .IgnoreError();
  SurvivesToNextEffect();  // It may also crash after the last one.
}

bool Cluster::SurvivesToNextEffect() {
  crashed_ = crashed_ || world_.Kills(crash_odds_);
  return !crashed_;
}

absl::Status Cluster::Write(const Writes& writes) {
  if (!SurvivesToNextEffect()) return HostError("the coordinator crashed");
  CheckBeforeStoring(writes);
  // The guard gives up on a state that it has rolled back, and on a faulty worker's part of one.
  const v1::RunState& state = writes.state ? *writes.state : world_.record.stored().state;
  const bool discards =
      (world_.guarded && writes.supersede_from) || state.recovering() == v1::CAUSE_FAULTY_DEVICE;
  if (writes.membership && !discards) CheckBeforeLoading(*writes.membership);
  if (writes.membership) CheckPlacement(*writes.membership);
  if (writes.state) CheckBeforeGivingUp(writes);
  CountRareEvents(writes);
  if (std::exchange(intervening_, false)) world_.interventions.erase(world_.interventions.begin());
  return world_.record.Write(writes);
}

// A crash may leave some workers with a message, and others without.
void Cluster::Deliver(const Send& send) {
  if (!crashed_) CheckBeforeSending(send.message);
  for (const StreamId id : send.to) {
    if (!SurvivesToNextEffect()) return;
    const auto found = streams_.find(id);
    if (found == streams_.end() || found->second->closed) continue;
    found->second->down.push_back(send.message);
    found->second->closed = send.message.has_finish();
  }
}

void Cluster::HangUp(StreamId stream) {
  if (SurvivesToNextEffect() && streams_.contains(stream)) streams_[stream]->closed = true;
}

void Cluster::StartPrune(const Prune& prune) {
  if (SurvivesToNextEffect()) prune_ = prune;
}

// The folders are listed only now, when more may have been ordered and committed.
void Cluster::FinishPrune() {
  const Prune prune = *std::exchange(prune_, std::nullopt);
  std::erase_if(world_.shards, [&](const auto& entry) {
    const std::string name = entry.first.substr(entry.first.rfind('/') + 1);
    return prune.Dooms(name, "id") || std::ranges::count(prune.drop, name) > 0;
  });
  for (const v1::Checkpoint& listed : world_.record.stored().checkpoints.checkpoints())
    EXPECT_TRUE(world_.shards.contains("/checkpoints/" + listed.name())) << listed.name();
}

void Cluster::StartManifestWrite(const ManifestWrite& write) {
  if (SurvivesToNextEffect()) manifests_.push_back(write.name);
}

void Cluster::StartInspection(const Inspection& inspection) {
  if (SurvivesToNextEffect()) inspections_.push_back(inspection);
}

// No checkpoint is ever damaged here, but a probe may go astray and the coordinator's disk may
// fail.
void Cluster::FinishInspections() {
  for (const Inspection& inspection : std::exchange(inspections_, {})) {
    absl::Status found = world_.Fault(20) ? PassingError("EIO") : absl::OkStatus();
    if (std::holds_alternative<ProbeSearch>(inspection) && world_.lost_mount && world_.Fault(40)) {
      world_.lost_mount = false;
      found = CorruptionError("no probe");
    }
    run_->OnInspected(inspection, found);
  }
  run_->OnStorageSeen(/*usable=*/!world_.Fault(20));
}

// The loss scaler may change only with a new step, by its policy, and from its newest state. The
// guard has more ways, and its runs are held to the rows of an undisturbed one.
void Cluster::CheckBeforeStoring(const Writes& writes) const {
  if (!writes.state || world_.guarded) return;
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

// While processes only die, no update is done again as long as each part of the state has a copy.
void Cluster::CheckBeforeLoading(const v1::Membership& next) const {
  const Run::Setup& stored = world_.record.stored();
  if (!world_.only_kills || next.generation() == stored.membership.generation() ||
      next.has_healing() ||
      next.state().updates() == stored.state.cursor().at().decision().adam_count())
    return;
  EXPECT_FALSE(StateLives()) << "the ranks go back to a checkpoint, though the state lives";
  // Nobody expects a heal of a run that has given up or gone back, until its ranks are ready again.
  if ((world_.seen.contains("gave_up") || world_.guarded) && stored.state.live().lineage() == 0)
    return;
  EXPECT_NE(next.why_not_healed(), "");
}

// Pods have room for whole groups. So while processes only die, no group is split unless the run
// has waited for a pod's workers, or survivors bring the split with them.
void Cluster::CheckPlacement(const v1::Membership& next) {
  const Run::Setup& stored = world_.record.stored();
  if (!stored.membership.ranks().empty() &&
      (next.ranks().empty() || next.generation() != stored.membership.generation()))
    ranks_freed_ = now_;
  if (next.generation() == stored.membership.generation() || next.ranks().empty()) return;
  const v1::ParallelSpec& parallel = stored.job.spec().parallel();
  const int group = parallel.tensor() * ZeroGroupSize(parallel);
  bool split = false;
  for (int rank = 0; rank < next.ranks_size(); ++rank)
    split |= next.ranks(rank).host() != next.ranks(rank / group * group).host();
  EXPECT_EQ(run_->Status().split_groups().empty(), !split);
  if (world_.pod_size == 0) return;

  const bool survivors_split = next.has_healing() && (was_split_ || parallel.has_min_data());
  if (split && world_.only_kills && !survivors_split) {
    ++world_.seen["split_after_waiting"];
    EXPECT_GE(now_ - ranks_freed_, Timeouts(stored.job.spec().faults()).heartbeat)
        << "a group was split with no wait for its pod";
  }
  was_split_ |= split;
}

void Cluster::CheckBeforeGivingUp(const Writes& writes) {
  const Run::Setup& stored = world_.record.stored();
  if (!RanOutOfRestarts(*writes.state) || RanOutOfRestarts(stored.state)) return;
  ++world_.seen["gave_up"];
  if (!world_.only_kills || !StateLives()) return;
  ++world_.seen["saved_before_giving_up"];
  const auto& saved = writes.checkpoints.value_or(stored.checkpoints);
  EXPECT_EQ(saved.checkpoints().empty() ? 0 : saved.checkpoints().rbegin()->adam_count(),
            stored.state.cursor().at().decision().adam_count())
      << "the run gives up a state that lives";
}

bool Cluster::StateLives() const {
  std::set<int> parts;
  for (const ModelWorker* worker : world_.workers) {
    if (const std::optional<int> part = worker->PartHeld()) parts.insert(*part);
  }
  return std::ssize(parts) == PartsOfState(world_.record.stored().job.spec().parallel());
}

void Cluster::CountRareEvents(const Writes& writes) {
  const Run::Setup& stored = world_.record.stored();
  for (const v1::Event& event : writes.events) {
    const bool healed = event.source() == v1::SOURCE_PEER && stored.membership.has_healing();
    if (healed) ++world_.seen["healed"];
    if (event.kind() == v1::Event::KIND_CHECKPOINT && stored.membership.ranks().empty())
      ++world_.seen["rescue"];
    if (event.kind() == v1::Event::KIND_DIAGNOSIS) ++world_.seen[NameOf(event.diagnosis())];
    if (event.kind() == v1::Event::KIND_LOSS && event.cause() == v1::CAUSE_FAULTY_DEVICE) {
      EXPECT_EQ(event.worker().incarnation(),
                writes.state->guard().drills().victims().at(0).worker())
          << "a healthy worker was fenced";
    }
    if (event.kind() == v1::Event::KIND_RESIZE)
      ++world_.seen[event.data() < stored.job.spec().parallel().data() ? "shrank" : "grew_back"];
  }
}

// A decision to apply or to skip must be in the record before any worker can hear it.
void Cluster::CheckBeforeSending(const v1::CoordinatorMessage& message) const {
  v1::Decision decision = message.decision();
  if (!decision.apply() && decision.reason() == v1::SKIP_REASON_NONE) return;
  // A decision may be repeated in the batch of a rollback, after which no worker's state counts.
  if (world_.guarded && world_.record.stored().state.live().lineage() == 0) return;
  decision.clear_round();
  decision.clear_checkpoint();
  decision.clear_next();
  const auto row = world_.record.steps().find(decision.step());
  EXPECT_TRUE(row != world_.record.steps().end() &&
              row->second.decision().SerializeAsString() == decision.SerializeAsString())
      << "the decision on step " << decision.step() << " is not in the record";
}

void Cluster::KillCoordinator() {
  const v1::RunState& state = world_.record.stored().state;
  if (crashed_ && !state.live().survivors().empty()) {
    ++world_.seen[state.recovering() == v1::CAUSE_RESIZE ? "coordinator_killed_in_resize"
                                                         : "coordinator_killed_in_heal"];
  }
  if (crashed_ && state.guard().has_inquiry()) ++world_.seen["coordinator_killed_in_diagnosis"];
  if (crashed_ && !state.interventions().empty()) ++world_.seen["coordinator_killed_in_set"];
  if (crashed_ && state.recovering() == v1::CAUSE_ROLLBACK)
    ++world_.seen["coordinator_killed_in_rollback"];
  run_.reset();
  crashed_ = false;
  manifests_.clear();
  inspections_.clear();
  prune_.reset();
  for (const auto& [id, connection] : std::exchange(streams_, {})) connection->closed = true;
}

}  // namespace lockstep::simulation
