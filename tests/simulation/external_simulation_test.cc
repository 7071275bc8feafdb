// Runs the state machine of an external run and the relays' side of the protocol under seeded
// schedules of faults. Each run must end with the record and the weights of an undisturbed one.
#include <deque>
#include <memory>
#include <random>

#include "base/error.h"
#include "base/random.h"
#include "base/testing.h"
#include "coordinator/core/memory_record.h"
#include "coordinator/external/external_run.h"
#include "worker/link/conversation.h"

namespace lockstep::simulation {
namespace {

#ifdef __SANITIZE_ADDRESS__
constexpr int kSchedules = 40;
#else
constexpr int kSchedules = 1000;
#endif
constexpr int kSteps = 30;
constexpr int kSaveEvery = 7;
constexpr absl::Duration kTick = absl::Milliseconds(10);

struct Scenario {
  int ranks = 1;
  int rounds_per_step = 1;
  std::string policy;
};

struct SavedState {
  uint64_t weights = 0;
  std::optional<v1::SavedScaler> scaler;
};

// A training program with its relay. Its weights are a hash of the updates that it has applied.
class Program {
 public:
  Program(const Scenario& scenario, int rank, uint64_t incarnation, const SavedState& saved)
      : scenario_(scenario),
        rank_(rank),
        weights_(saved.weights),
        conversation_(Identity(incarnation, saved)) {}

  Conversation& conversation() { return conversation_; }
  uint64_t weights() const { return weights_; }

  // Returns what the program says next. Rank 0 writes its checkpoints to `saved`.
  std::optional<v1::WorkerMessage> Work(SavedState& saved) {
    if (const std::optional<v1::Assignment> assignment = conversation_.TakeAssignment()) {
      scaler_ = assignment->course().scaler();
      if (rank_ == 0) saved = {weights_, scaler_};
      return Next();
    }
    const std::optional<v1::CoordinatorMessage> answer = conversation_.TakeAnswer();
    if (!answer) return std::nullopt;
    const v1::Decision& decision = answer->decision();
    EXPECT_EQ(decision.step(), scaler_.step() + 1);
    if (decision.apply())
      weights_ = RandomKey(weights_).Bits(std::bit_cast<uint64_t>(decision.clip_coefficient()));
    if (round_ % scenario_.rounds_per_step == 0) {
      scaler_ = decision.course().scaler();
      if (rank_ == 0 && scaler_.step() % kSaveEvery == 0) saved = {weights_, scaler_};
    }
    return Next();
  }

 private:
  v1::Join Identity(uint64_t incarnation, const SavedState& saved) const {
    v1::Join join;
    join.set_incarnation(incarnation);
    join.mutable_client()->set_rank(rank_);
    join.mutable_client()->set_world_size(scenario_.ranks);
    join.mutable_client()->add_settings("loss_scale.policy=" + scenario_.policy);
    if (saved.scaler) *join.mutable_client()->mutable_restored() = *saved.scaler;
    return join;
  }

  v1::WorkerMessage Next() {
    v1::WorkerMessage message;
    if (scaler_.step() == kSteps) {
      message.mutable_leaving();
      return conversation_.Say(message);
    }
    const int64_t step = scaler_.step() + 1;
    const RandomKey key =
        RandomKey(weights_).For(step).For(rank_).For(round_ % scenario_.rounds_per_step);
    const double size = 1 + static_cast<double>(key.Bits(0) % 100) / 100;
    v1::Vote& vote = *message.mutable_vote();
    vote.set_round(++round_);
    vote.set_step(step);
    vote.set_loss_scale(scaler_.scale());
    vote.set_squared_norm(step % 11 == 0 ? 1e9 : size);
    vote.mutable_client()->set_plain_loss(size);
    if (size * scaler_.scale() > 450) vote.add_nonfinite_after_reduction("weight");
    return conversation_.Say(message);
  }

  const Scenario& scenario_;
  const int rank_;
  uint64_t weights_;
  Conversation conversation_;
  v1::SavedScaler scaler_;
  int64_t round_ = 0;
};

struct Process {
  Program program;
  StreamId stream = 0;  // 0 between streams.
  std::deque<v1::WorkerMessage> outgoing;
  std::deque<v1::CoordinatorMessage> incoming;
  std::optional<v1::Finish> finish;
};

// The programs, a launcher that starts all again if one fails, the network and the coordinator.
class World final : private RecordWriter, private WorkerTransport, private Reporter {
 public:
  // With no seed, there is no fault.
  World(const Scenario& scenario, std::optional<uint64_t> seed)
      : scenario_(scenario),
        faulty_(seed.has_value()),
        random_(seed.value_or(0)),
        record_({absl::StrCat("{workers: ", scenario.ranks,
                              ", loss_scale: {initial: 64, growth_interval: 3},"
                              " optimizer: {clip_norm: 1}, guard: {action: protect, window: 8},"
                              " faults: {heartbeat_timeout: 1s}}")},
                DefaultExternalSpec()) {}

  // Returns false if the run does not end.
  bool Run() {
    Launch();
    for (int tick = 0; tick < 100'000; ++tick, now_ += kTick) {
      if (run_ == nullptr && Sometimes(10, /*calm=*/true))
        run_ = std::make_unique<ExternalRun>(record_.Open(), now_);
      if (run_ != nullptr) run_->Tick(now_);
      for (Process& process : processes_) Turn(process, tick);
      if (run_ != nullptr) TurnOfCoordinator();
      const auto failed = [](const Process& one) {
        return one.finish && one.finish->outcome() != v1::OUTCOME_DONE;
      };
      const bool unbidden = std::ranges::any_of(processes_, failed);
      if (unbidden)
        unbidden_failures_.push_back(std::ranges::find_if(processes_, failed)->finish->message());
      if (unbidden || Sometimes(300)) Launch();
      if (std::ranges::all_of(processes_, [](const Process& one) { return bool(one.finish); }))
        return true;
    }
    return false;
  }

  const MemoryRecord& record() const { return record_; }
  const std::deque<Process>& processes() const { return processes_; }
  const std::vector<std::string>& unbidden_failures() const { return unbidden_failures_; }

 private:
  bool Sometimes(int one_in, bool calm = false) { return faulty_ ? random_() % one_in == 0 : calm; }

  // The ranks before die without a word.
  void Launch() {
    for (Process& process : processes_) Break(process);
    processes_.clear();
    for (int rank = 0; rank < scenario_.ranks; ++rank)
      processes_.push_back({Program(scenario_, rank, ++incarnations_, saved_)});
  }

  void Break(Process& process) {
    if (process.stream != 0 && run_ != nullptr) run_->OnStreamClosed(process.stream);
    process.stream = 0;
    process.outgoing.clear();
    process.incoming.clear();
  }

  void Turn(Process& process, int tick) {
    if (process.finish) return;
    Conversation& conversation = process.program.conversation();
    if (Sometimes(60)) Break(process);
    if (process.stream == 0 && run_ != nullptr) {
      process.stream = ++streams_;
      std::ranges::move(conversation.Open(), std::back_inserter(process.outgoing));
    }
    for (; !process.incoming.empty() && !Sometimes(3); process.incoming.pop_front()) {
      conversation.Hear(process.incoming.front());
      if (process.incoming.front().has_finish()) process.finish = process.incoming.front().finish();
    }
    if (process.finish) return Break(process);
    std::optional<v1::WorkerMessage> message = process.program.Work(saved_);
    if (!message && tick % 10 == 0) message.emplace().mutable_heartbeat();
    if (message && process.stream != 0) process.outgoing.push_back(*std::move(message));
    for (; !process.outgoing.empty() && !Sometimes(3); process.outgoing.pop_front())
      run_->OnMessage(process.stream, process.outgoing.front());
  }

  void TurnOfCoordinator() {
    using Request = v1::CommandRequest;
    if (Sometimes(20))
      run_->OnCommand(Sometimes(4) ? Request::KIND_PAUSE : Request::KIND_RESUME).IgnoreError();
    NoCheckpointFolders none;
    if (ExecuteEffects(run_->Advance(), {*this, *this, *this, none}).ok() && !Sometimes(200))
      return;
    run_.reset();
    for (Process& process : processes_) Break(process);
  }

  // The coordinator may die just before a write, or between the write and its messages.
  absl::Status Write(const Writes& writes) override {
    if (Sometimes(100)) return PassingError("killed");
    CHECK_OK(record_.Write(writes));
    return Sometimes(100) ? PassingError("killed") : absl::OkStatus();
  }

  void Deliver(const Send& send) override {
    for (Process& process : processes_) {
      if (std::ranges::count(send.to, process.stream) > 0) process.incoming.push_back(send.message);
    }
  }
  void HangUp(StreamId) override {}
  void Report(const Effects&) override {}

  const Scenario& scenario_;
  const bool faulty_;
  std::mt19937_64 random_;
  absl::Time now_ = absl::FromUnixSeconds(1000);
  MemoryRecord record_;
  std::unique_ptr<ExternalRun> run_;
  std::deque<Process> processes_;
  SavedState saved_;
  uint64_t incarnations_ = 0;
  StreamId streams_ = 0;
  std::vector<std::string> unbidden_failures_;
};

std::vector<std::string> RowsOf(const World& world) {
  std::vector<std::string> rows;
  for (auto [step, row] : world.record().steps()) {
    row.clear_seconds();
    rows.push_back(row.SerializeAsString());
  }
  return rows;
}

TEST(ExternalSimulation, FaultsChangeNeitherTheRecordNorTheWeights) {
  constexpr const char* kPolicies[] = {"dynamic", "megatron", "deepspeed"};
  std::map<int, int64_t> skips;
  int64_t redone = 0;
  for (int seed = 0; seed < kSchedules; ++seed) {
    SCOPED_TRACE(absl::StrCat("seed ", seed));
    const Scenario scenario = {1 + seed % 4, 1 + seed / 4 % 2, kPolicies[seed / 8 % 3]};
    World calm(scenario, std::nullopt);
    World struck(scenario, seed);
    ASSERT_TRUE(calm.Run());
    ASSERT_TRUE(struck.Run());
    ASSERT_EQ(struck.record().steps().size(), kSteps);
    ASSERT_TRUE(RowsOf(struck) == RowsOf(calm));
    for (const Process& process : struck.processes())
      ASSERT_EQ(process.program.weights(), calm.processes().front().program.weights());
    // No fault of the coordinator or the network costs the ranks a restart.
    ASSERT_THAT(struck.unbidden_failures(), testing::IsEmpty());
    for (const auto& [step, row] : calm.record().steps()) ++skips[row.decision().reason()];
    redone += struck.record().stored().state.totals().redone();
  }
  EXPECT_GT(skips[v1::SKIP_REASON_GRADIENT_OVERFLOW], 0);
  EXPECT_GT(skips[v1::SKIP_REASON_SPIKE], 0);
  EXPECT_GT(redone, 0);
}

}  // namespace
}  // namespace lockstep::simulation
