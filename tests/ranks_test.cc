// What only a look inside every rank can show: that copies agree, and that a skip changes nothing.
#include <sys/stat.h>

#include <future>
#include <iterator>

#include "coordinator/core/decide.h"
#include "job/resolve.h"
#include "kernels/cpu/device.h"
#include "tests/local_ranks.h"
#include "worker/trainer.h"

namespace lockstep {
namespace {

constexpr int kRanks = 4;  // Tensor 2 x data 2.
constexpr Role kLastingRoles[] = {Role::kWeights, Role::kMaster, Role::kFirstMoment,
                                  Role::kSecondMoment};

std::string BytesOf(const Tensor& tensor) {
  return {static_cast<const char*>(tensor.data()), static_cast<size_t>(tensor.bytes())};
}

class Ranks : public testing::TestWithParam<std::string> {
 protected:
  void Start(const std::string& setting) {
    folder_.Write(
        "m/config.json",
        R"({"model_type": "gpt2", "n_layer": 2, "n_embd": 10, "n_head": 2, "n_inner": 13, "vocab_size": 131, "n_positions": 9})");
    folder_.Write("text",
                  "the quick brown fox jumps over the lazy dog, and then it goes home again");
    const auto file = folder_.Write("job.yaml",
                                    "{model: {from: m}, data: {train: text, sequence_length: 7}, "
                                    "steps: 30, batch: {global: 4, micro: 1},"
                                    " parallel: {tensor: 2, data: 2}, loss_scale: {initial: 256}, "
                                    "optimizer: {lr: 0.01, clip_norm: 0.01}}");
    ASSERT_OK_AND_ASSIGN(job_, ResolveJob(file, std::vector{"precision=" + GetParam(), setting}));
    scaler_.emplace(job_.spec().loss_scale(), job_.spec().precision());
    last_ = BeforeFirstStep(*scaler_);
    LocalRendezvous rendezvous;
    OnEveryRank(kRanks, [&](int rank) {
      const auto [tensor, data, pipeline, zero] = Position::OfRank(rank, job_.spec().parallel());
      groups_[rank] = {rendezvous.Connect(absl::StrCat("tensor", data.index), tensor),
                       rendezvous.Connect(absl::StrCat("data", tensor.index), data)};
      trainers_[rank] = Trainer::Create(job_, rank, *device_).value();
      CHECK_OK(trainers_[rank]->LoadInitialWeights());
    });
  }

  void Step() {
    Vote();
    Apply();
  }

  void Vote() {
    v1::StepOrder order;
    order.set_step(last_.decision().step() + 1);
    order.set_loss_scale(last_.scaler().scale());
    std::vector<v1::Vote> votes(kRanks);
    OnEveryRank(kRanks, [&](int rank) {
      votes[rank] = trainers_[rank]->ComputeVote(order, groups_[rank]).value();
    });
    last_ = Decide(job_.spec(), *scaler_, last_, votes);
  }

  void Apply() {
    for (const auto& trainer : trainers_) trainer->Apply(last_.decision());
  }

  // Has rank 0 write its shard into a pipe, which stands for storage that hangs until it is read.
  std::filesystem::path SaveIntoAPipe(const std::string& name) {
    std::filesystem::path pipe = folder_.path() / name / "rank-00000.safetensors.partial";
    std::filesystem::create_directory(pipe.parent_path());
    PCHECK(mkfifo(pipe.c_str(), 0600) == 0);
    const auto reported = std::make_shared<std::promise<v1::ShardReport>>();
    report_ = reported->get_future();
    v1::CheckpointOrder order;
    order.set_folder(pipe.parent_path());
    CHECK_OK(trainers_[0]->StartCheckpoint(
        order, [reported](const v1::ShardReport& report) { reported->set_value(report); }));
    return pipe;
  }

  static std::string Drain(const std::filesystem::path& pipe) {
    std::ifstream file(pipe, std::ios::binary);
    return {std::istreambuf_iterator(file), {}};
  }

  std::string StateOf(int rank) const {
    const ModelState& state = trainers_[rank]->state();
    std::string bytes;
    for (const Role role : kLastingRoles) {
      for (int unit = 0; unit < state.units(); ++unit) bytes += BytesOf(state.Kept(role, unit));
    }
    return bytes;
  }

  ScratchFolder folder_;
  std::future<v1::ShardReport> report_;  // Of the last shard.
  v1::ResolvedJob job_;
  std::optional<Scaler> scaler_;
  v1::StepRecord last_;
  const std::unique_ptr<Device> device_ = cpu::NewDevice(1);
  Groups groups_[kRanks];
  std::unique_ptr<Trainer> trainers_[kRanks];
};

TEST_P(Ranks, AnInfOnAnyOneRankChangesNoBitOnAny) {
  // A norm's gain counts in the gradient norm on one rank only, but a bad copy matters on all.
  Start(
      "inject=[{step: 2, rank: 0}, {step: 4, rank: 1, tensor: transformer.ln_f.weight}, {step: 6, "
      "rank: 2, value: nan},"
      " {step: 8, rank: 3, tensor: transformer.wte.weight}]");
  for (int culprit = 0; culprit < kRanks; ++culprit) {
    const std::string initial = StateOf(culprit);
    Step();
    ASSERT_TRUE(last_.decision().apply());
    EXPECT_TRUE(StateOf(culprit) != initial);

    const std::vector<std::string> before = {StateOf(0), StateOf(1), StateOf(2), StateOf(3)};
    Step();
    EXPECT_EQ(DescribeSkip(last_), absl::StrCat("gradient_overflow, first seen on rank ", culprit,
                                                " in ", job_.spec().inject(culprit).tensor()));
    EXPECT_EQ(last_.origins_size(), 1);
    for (int rank = 0; rank < kRanks; ++rank) EXPECT_TRUE(StateOf(rank) == before[rank]) << rank;
  }
}

TEST_P(Ranks, CopiesStayBitIdenticalThroughClippedSteps) {
  Start("gradient_dtype=model");
  for (int step = 0; step < 30; ++step) {
    Step();
    ASSERT_TRUE(last_.decision().apply() && last_.decision().clip_coefficient() < 1);
  }
  EXPECT_TRUE(StateOf(0) == StateOf(2));
  EXPECT_TRUE(StateOf(1) == StateOf(3));
  for (const Role role : kLastingRoles) {
    for (const ParameterRef copied : {ParameterRef{0, embedding::kPositions},
                                      {1, gpt2::kAttentionGain},
                                      {1, gpt2::kAttentionOutBias},
                                      {2, gpt2::kMlpShift},
                                      {2, gpt2::kDownBias},
                                      {3, head::kGain}}) {
      EXPECT_TRUE(BytesOf(trainers_[0]->state().Matrix(role, copied)) ==
                  BytesOf(trainers_[1]->state().Matrix(role, copied)));
    }
  }
}

TEST_P(Ranks, AnUpdateWaitsForAShardThatIsWrittenInPlace) {
  Start("checkpoint.copy=false");
  Step();
  const std::string saved = Drain(SaveIntoAPipe("prompt"));
  const std::filesystem::path pipe = SaveIntoAPipe("late");
  Vote();
  std::future<void> update = std::async(std::launch::async, [&] { Apply(); });
  EXPECT_EQ(update.wait_for(std::chrono::milliseconds(100)), std::future_status::timeout);
  EXPECT_TRUE(Drain(pipe) == saved);
  update.get();
  EXPECT_TRUE(Drain(SaveIntoAPipe("next")) != saved);
}

TEST_P(Ranks, AShardThatHoldsAnUpdateBackTooLongFailsAndTrainingGoesOn) {
  Start("faults.step_timeout=1s");
  const std::string initial = StateOf(0);
  const std::filesystem::path pipe = SaveIntoAPipe("hung");
  Step();
  EXPECT_TRUE(StateOf(0) != initial);
  EXPECT_EQ(Drain(pipe), "");
  EXPECT_THAT(report_.get().error(), testing::HasSubstr("Set checkpoint.copy to true"));
}

TEST_P(Ranks, WithACopyUpdatesGoOnWhileStorageHangs) {
  Start("checkpoint.copy=true");
  Step();
  const std::string saved = Drain(SaveIntoAPipe("prompt"));
  const std::filesystem::path pipe = SaveIntoAPipe("late");
  Step();
  Step();
  EXPECT_TRUE(Drain(pipe) == saved);
  EXPECT_TRUE(Drain(SaveIntoAPipe("next")) != saved);
}

INSTANTIATE_TEST_SUITE_P(Precisions, Ranks, testing::Values("fp16", "bf16", "fp32"));

}  // namespace
}  // namespace lockstep
