// What only a look inside every rank can show: that copies agree, that a skip changes nothing, and
// that a rank's state outlives its groups.
#include <future>

#include "storage/faulty_file_system.h"
#include "tests/local_job.h"
#include "tests/local_ranks.h"

namespace lockstep {
namespace {

constexpr int kRanks = 4;

// The parameter is the precision.
class Ranks : public testing::TestWithParam<std::string> {
 protected:
  ~Ranks() override { files_.Heal(); }

  LocalJob& Start(const std::string& setting) {
    return job_.emplace(kOddGpt2, std::vector<std::string>{"parallel={tensor: 2, data: 2}",
                                                           "optimizer.clip_norm=0.01",
                                                           "precision=" + GetParam(), setting});
  }

  // Has rank 0 begin its shard. If the folder's name has "hung" in it, the storage hangs.
  std::future<v1::ShardReport> BeginShard(const std::string& folder) {
    files_.Hang({FileOperation::kCreate, "hung"});
    const auto report = std::make_shared<std::promise<v1::ShardReport>>();
    v1::CheckpointOrder order;
    order.set_folder(folder);
    CHECK_OK(job_->trainer(0).StartCheckpoint(
        files_.storage(), order,
        [report](const v1::ShardReport& done) { report->set_value(done); }));
    return report->get_future();
  }

  uint32_t ChecksumOfAShard(const std::string& folder) {
    const v1::ShardReport report = BeginShard(folder).get();
    CHECK(report.has_written()) << report.error();
    return report.written().crc32c();
  }

  FaultyFileSystem files_;
  std::optional<LocalJob> job_;
};

TEST_P(Ranks, AnInfOnAnyOneRankChangesNoBitOnAny) {
  // A norm's gain counts in the gradient norm on one rank only, but a bad copy matters on all.
  LocalJob& job = Start(R"(inject=[{step: 2, rank: 0},
                                   {step: 4, rank: 1, tensor: transformer.ln_f.weight},
                                   {step: 6, rank: 2, value: nan},
                                   {step: 8, rank: 3, tensor: transformer.wte.weight}])");
  for (int culprit = 0; culprit < kRanks; ++culprit) {
    const std::string initial = job.StateOf(culprit);
    job.Train(1);
    ASSERT_TRUE(job.last().decision().apply());
    EXPECT_TRUE(job.StateOf(culprit) != initial);

    const std::vector before = {job.StateOf(0), job.StateOf(1), job.StateOf(2), job.StateOf(3)};
    job.Train(1);
    EXPECT_EQ(DescribeSkip(job.last()),
              absl::StrCat("gradient_overflow, first seen on rank ", culprit, " in ",
                           job.job().spec().inject(culprit).tensor()));
    EXPECT_EQ(job.last().origins_size(), 1);
    for (int rank = 0; rank < kRanks; ++rank)
      EXPECT_TRUE(job.StateOf(rank) == before[rank]) << rank;
  }
}

TEST_P(Ranks, CopiesStayBitIdenticalThroughClippedSteps) {
  LocalJob& job = Start("gradient_dtype=model");
  for (int step = 0; step < 30; ++step) {
    job.Train(1);
    ASSERT_TRUE(job.last().decision().apply() && job.last().decision().clip_coefficient() < 1);
  }
  EXPECT_TRUE(job.StateOf(0) == job.StateOf(2));
  EXPECT_TRUE(job.StateOf(1) == job.StateOf(3));

  const ModelState &first = job.trainer(0).state(), &second = job.trainer(1).state();
  int copied = 0;
  for (int unit = 0; unit < first.units(); ++unit) {
    for (const Parameter& parameter : first.table()[unit].trained.parameters) {
      if (parameter.copies == 1) continue;
      ++copied;
      for (const Role role : {Role::kWeights, Role::kMaster, SlotRole(0), SlotRole(1)}) {
        EXPECT_TRUE(BytesOf(first.Whole(role, unit).Elements(parameter.offset, parameter.size())) ==
                    BytesOf(second.Whole(role, unit).Elements(parameter.offset, parameter.size())))
            << parameter.name;
      }
    }
  }
  // The positions, the last norm's two, and in each block two norms and two row-parallel biases.
  EXPECT_EQ(copied, 1 + 2 + 3 * 6);
}

TEST_P(Ranks, StateOutlivesGroupsThatAreAbortedInMidStep) {
  LocalJob& undisturbed = Start("parallel.zero=3");
  undisturbed.Train(4);
  const LocalJob::Tensors expected = undisturbed.Gather(Role::kMaster);

  LocalJob& job = Start("parallel.zero=3");
  job.Train(2);
  // The last rank never joins the step, so the others wait for it until their groups are aborted.
  OnEveryRank(kRanks, [&](int rank) {
    if (rank < kRanks - 1) {
      EXPECT_FALSE(job.trainer(rank).ComputeVote(job.NextOrder()).ok());
      return;
    }
    while (job.groups(1).shards->progress() == job.groups(rank).shards->progress())
      std::this_thread::yield();
    for (int each = 0; each < kRanks; ++each) {
      for (const auto& group : job.groups(each).all()) group->Abort();
    }
  });
  job.Connect();
  job.Train(2);
  EXPECT_TRUE(job.Gather(Role::kMaster) == expected);
}

TEST_P(Ranks, AnUpdateWaitsForAShardThatIsWrittenInPlace) {
  LocalJob& job = Start("checkpoint.copy=false");
  job.Train(1);
  const uint32_t saved = ChecksumOfAShard("/prompt");
  std::future<v1::ShardReport> late = BeginShard("/hung");
  job.Vote();
  std::future<void> update = std::async(std::launch::async, [&] { job.Apply(); });
  EXPECT_EQ(update.wait_for(std::chrono::milliseconds(100)), std::future_status::timeout);
  files_.Heal();
  EXPECT_EQ(late.get().written().crc32c(), saved);
  update.get();
  EXPECT_NE(ChecksumOfAShard("/next"), saved);
}

TEST_P(Ranks, AShardThatHoldsAnUpdateBackTooLongFailsAndTrainingGoesOn) {
  LocalJob& job = Start("faults.step_timeout=1s");
  const std::string initial = job.StateOf(0);
  std::future<v1::ShardReport> late = BeginShard("/hung");
  job.Train(1);
  EXPECT_TRUE(job.StateOf(0) != initial);
  files_.Heal();
  EXPECT_THAT(late.get().error(), testing::HasSubstr("Set checkpoint.copy to true"));
  EXPECT_THAT(files_.storage().List("/hung").value(), testing::IsEmpty());
}

TEST_P(Ranks, WithACopyUpdatesGoOnWhileStorageHangs) {
  LocalJob& job = Start("checkpoint.copy=true");
  job.Train(1);
  const uint32_t saved = ChecksumOfAShard("/prompt");
  std::future<v1::ShardReport> late = BeginShard("/hung");
  job.Train(2);
  files_.Heal();
  EXPECT_EQ(late.get().written().crc32c(), saved);
  EXPECT_NE(ChecksumOfAShard("/next"), saved);
}

INSTANTIATE_TEST_SUITE_P(Precisions, Ranks, testing::Values("fp16", "bf16", "fp32"));

}  // namespace
}  // namespace lockstep
