#include "cli/render/views.h"

#include <cmath>

#include "gmock/gmock.h"
#include "gtest/gtest.h"

namespace lockstep {
namespace {

using testing::HasSubstr;
using testing::Not;

// Returns a healthy run at step 10 of 100, whose last update was 65 seconds ago.
v1::RunStatus Training(int ranks) {
  v1::RunStatus status;
  status.set_run_id("abc");
  status.set_state(v1::STATE_TRAINING);
  status.set_steps(100);
  status.set_unix_micros(100'000'000);
  status.mutable_head()->mutable_decision()->set_step(10);
  status.mutable_head()->mutable_decision()->set_adam_count(9);
  status.mutable_totals()->set_applied_step(10);
  status.mutable_totals()->set_applied_unix_micros(35'000'000);
  status.set_workers_needed(ranks);
  status.set_workers_connected(ranks);
  for (int number = 0; number < ranks; ++number) {
    v1::RankStatus& rank = *status.add_ranks();
    rank.set_rank(number);
    rank.set_connected(true);
  }
  return status;
}

std::string AdviceFor(const v1::RunStatus& status) { return ToJson(status)["next"]; }

TEST(StepJson, ASkipHasItsOriginsAndNoNorm) {
  v1::StepRecord step;
  step.mutable_decision()->set_step(3);
  step.mutable_decision()->set_reason(v1::SKIP_REASON_NONFINITE_LOSS);
  step.mutable_decision()->set_loss_scale(8);
  step.set_loss(NAN);
  step.set_grad_norm(5);
  v1::Origin& origin = *step.add_origins();
  origin.set_rank(1);
  origin.set_tensor("wte");
  EXPECT_EQ(ToJsonLine(ToJson(step)),
            R"({"step":3,"applied":false,"loss":null,"grad_norm":null,"clip_coefficient":null,)"
            R"("loss_scale":8.0,"learning_rate":0.0,"seconds":0.0,"batch":3,"update_norm":null,)"
            R"("reason":"nonfinite_loss",)"
            R"("origins":[{"rank":1,"tensor":"wte"}]})");
}

TEST(StepJson, AnUpdateHasItsNormAndAnyValidationLoss) {
  v1::StepRecord step;
  step.mutable_decision()->set_apply(true);
  step.set_grad_norm(5);
  EXPECT_EQ(ToJson(step)["grad_norm"], 5);
  EXPECT_FALSE(ToJson(step).contains("reason"));
  EXPECT_FALSE(ToJson(step).contains("validation_loss"));
  step.set_validation_loss(0);
  EXPECT_EQ(ToJson(step)["validation_loss"], 0);
}

TEST(StatusView, AgesAreOnTheCoordinatorsClock) {
  const v1::RunStatus status = Training(1);
  EXPECT_EQ(ToJsonLine(ToJson(status)["last_applied"]), R"({"step":10,"age_seconds":65.0})");
  EXPECT_TRUE(ToJson(status)["last_checkpoint"].is_null());
  EXPECT_THAT(ToText(status),
              HasSubstr("10 of 100, 1 skipped\nlast applied   step 10, 1m5s ago\n"));
}

TEST(StatusView, ARankIsMissingIfItIsSilentOrDisconnected) {
  v1::RunStatus status = Training(4);
  status.mutable_ranks(0)->set_silent_seconds(2.9);
  status.mutable_ranks(1)->set_silent_seconds(3.1);
  status.mutable_ranks(2)->set_connected(false);
  EXPECT_EQ(ToJson(status)["workers_missing"], 2);
  EXPECT_THAT(AdviceFor(status), HasSubstr("missing ranks' hosts"));
  status.set_state(v1::STATE_DONE);
  EXPECT_EQ(ToJson(status)["workers_missing"], 0);
}

TEST(StatusView, ALargeRunShowsTheRanksThatNeedAttentionFirst) {
  v1::RunStatus status = Training(64);
  status.mutable_ranks(40)->set_compute_seconds(9);
  status.mutable_ranks(50)->set_awaited(true);
  status.mutable_ranks(60)->set_connected(false);
  EXPECT_THAT(ToText(status),
              testing::ContainsRegex("missing\n  rank 60 .*MISSING.*rank 50 .*awaited.*rank 40 "));
  EXPECT_THAT(ToText(status), HasSubstr("and 56 more"));
  EXPECT_EQ(ToJson(status)["ranks"].size(), 64);
}

TEST(StatusView, TheAdviceFollowsWhatIsWrong) {
  v1::RunStatus status = Training(0);
  status.mutable_totals()->set_applied_step(8);
  EXPECT_EQ(AdviceFor(status), "Nothing.");
  status.mutable_totals()->set_applied_step(7);
  EXPECT_EQ(AdviceFor(status), "The last 3 steps were skipped. Run `lockstep explain 10`.");
  status.set_state(v1::STATE_WAITING);
  status.set_workers_needed(2);
  EXPECT_THAT(AdviceFor(status), HasSubstr("Start 2 more of lockstep-worker"));
  status.set_state(v1::STATE_PAUSED);
  EXPECT_THAT(AdviceFor(status), HasSubstr("lockstep resume"));
}

TEST(StatusView, ANodeIsNamedIfItDiffersFromItsHost) {
  v1::RunStatus status = Training(3);
  for (v1::RankStatus& rank : *status.mutable_ranks()) rank.set_host("pod");
  status.mutable_ranks(0)->set_node("gpu-7");
  status.mutable_ranks(1)->set_node("pod");
  EXPECT_THAT(ToText(status), testing::ContainsRegex("on pod, node gpu-7: .*on pod: .*on pod: "));
  EXPECT_EQ(ToJson(status)["ranks"][0]["node"], "gpu-7");
  EXPECT_TRUE(ToJson(status)["ranks"][2]["node"].is_null());
}

TEST(StatusView, TheTextHasReleasesOnlyIfTheyDiffer) {
  v1::RunStatus status = Training(2);
  status.set_release("0.2.0");
  for (v1::RankStatus& rank : *status.mutable_ranks()) rank.set_release("0.2.0");
  EXPECT_THAT(ToText(status), Not(HasSubstr("0.2.0")));
  EXPECT_EQ(ToJson(status)["release"], "0.2.0");
  status.mutable_ranks(1)->set_release("1ade06b");
  EXPECT_THAT(ToText(status), HasSubstr("coordinator 0.2.0, 1 rank 0.2.0, 1 rank 1ade06b\n"));
  EXPECT_EQ(ToJson(status)["ranks"][1]["release"], "1ade06b");
}

TEST(StatusView, SplitGroupsAreAWarning) {
  v1::RunStatus status = Training(2);
  EXPECT_TRUE(ToJson(status)["split_groups"].is_null());
  status.set_split_groups("a group spans hosts");
  EXPECT_EQ(ToJson(status)["split_groups"], "a group spans hosts");
  EXPECT_THAT(ToText(status), HasSubstr("warning        a group spans hosts\n"));
}

TEST(StatusView, NamesCannotSendEscapeSequencesToTheTerminal) {
  v1::RunStatus status = Training(1);
  status.mutable_ranks(0)->set_host("a\x1b[2Jb");
  status.set_detail("c\x1b[2Jd");
  EXPECT_THAT(ToText(status), testing::AllOf(HasSubstr("a\\x1b[2Jb"), Not(HasSubstr("\x1b"))));
}

TEST(JsonLine, ReplacesBytesThatAreNotUtf8) { EXPECT_EQ(ToJsonLine("a\xff"), "\"a\uFFFD\""); }

}  // namespace
}  // namespace lockstep
