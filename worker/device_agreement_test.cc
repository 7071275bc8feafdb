#include "worker/device_agreement.h"

#include "base/testing.h"
#include "tests/local_ranks.h"

namespace lockstep {
namespace {

using testing::ElementsAre;

constexpr int64_t kGiB = int64_t{1} << 30;

v1::Assignment AssignmentOf(int rank, int ranks) {
  v1::Assignment assignment;
  assignment.set_rank(rank);
  v1::JobSpec& spec = *assignment.mutable_job()->mutable_spec();
  spec.mutable_parallel()->set_tensor(1);
  spec.mutable_parallel()->set_pipeline(1);
  spec.mutable_parallel()->set_data(ranks);
  spec.mutable_batch()->set_global(3 * ranks);
  spec.mutable_batch()->set_micro(3);
  spec.set_attention(v1::ATTENTION_CHUNKED);
  spec.set_precision(v1::PRECISION_FP32);
  v1::ModelConfig& model = *assignment.mutable_job()->mutable_model();
  model.set_width(8);
  model.set_heads(1);
  return assignment;
}

cuda::Card Card(const std::string& uuid, bool held = false) {
  return {.uuid = uuid, .architecture = 90, .memory_bytes = kGiB, .held = held};
}

// Returns the plan, once it has checked that every rank got the same one.
v1::DevicePlan PlanFor(const std::vector<Offer>& offers) {
  const int ranks = static_cast<int>(offers.size());
  LocalRendezvous rendezvous;
  std::vector<v1::DevicePlan> plans(ranks);
  OnEveryRank(ranks, [&](int rank) {
    plans[rank] = Agree(AssignmentOf(rank, ranks), offers[rank], rendezvous).value();
  });
  for (const v1::DevicePlan& plan : plans) EXPECT_EQ(plan.DebugString(), plans[0].DebugString());
  return plans[0];
}

TEST(DeviceAgreement, RanksThatSeeTheSameGpusTakeOneEach) {
  const Offer both = {{Card("a"), Card("b")}};
  const v1::DevicePlan plan = PlanFor({both, both});
  EXPECT_THAT(plan.cards(), ElementsAre(0, 1));
  EXPECT_FALSE(plan.staged());
}

TEST(DeviceAgreement, ARankKeepsTheGpuThatItHolds) {
  const v1::DevicePlan plan =
      PlanFor({{{Card("a"), Card("b")}}, {{Card("a", /*held=*/true), Card("b")}}});
  EXPECT_THAT(plan.cards(), ElementsAre(1, 0));
}

TEST(DeviceAgreement, IfAnyTwoRanksShareAGpuAllStageTheirCollectives) {
  const v1::DevicePlan plan = PlanFor({{{Card("a")}}, {{Card("a")}}, {{Card("b")}}});
  EXPECT_TRUE(plan.staged());
  EXPECT_EQ(plan.most_sharers(), 2);
}

TEST(DeviceAgreement, ARankWithoutAGpuAmongRanksWithOneIsNamed) {
  LocalRendezvous rendezvous;
  rendezvous.Publish("device/1", "cpu 1000000");
  EXPECT_THAT(Agree(AssignmentOf(0, 2), {{Card("a")}}, rendezvous).status(),
              IsBadInput("only one of ranks 0 and 1 has a usable GPU"));
}

// Such a worker writes one line of two words, and reads the first two words of the answer.
TEST(DeviceAgreement, AWorkerOfTheFirstReleaseCanBeAnyRank) {
  LocalRendezvous as_second;
  as_second.Publish("device/1", "a 1000000");
  ASSERT_OK(Agree(AssignmentOf(0, 2), {{Card("a")}}, as_second).status());
  EXPECT_THAT(as_second.Await("device/consensus").value(), testing::StartsWith("1 3\n"));

  LocalRendezvous as_first;
  as_first.Publish("device/consensus", "1 2");
  ASSERT_OK_AND_ASSIGN(const v1::DevicePlan plan,
                       Agree(AssignmentOf(1, 2), {{Card("a")}}, as_first));
  EXPECT_TRUE(plan.staged());
  EXPECT_EQ(plan.micro(), 2);
  EXPECT_THAT(as_first.Await("device/1").value(), testing::StartsWith("a 1073741824\n"));
}

}  // namespace
}  // namespace lockstep
