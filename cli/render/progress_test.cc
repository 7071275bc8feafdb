#include "cli/render/progress.h"

#include <sstream>

#include "absl/strings/str_split.h"
#include "gmock/gmock.h"
#include "gtest/gtest.h"

namespace lockstep {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using testing::StartsWith;

v1::StepRecord AppliedStep(int64_t number, double seconds) {
  v1::StepRecord step;
  step.mutable_decision()->set_step(number);
  step.mutable_decision()->set_apply(true);
  step.mutable_decision()->set_adam_count(number);
  step.mutable_decision()->set_loss_scale(1024);
  step.set_loss(2.5);
  step.set_tokens(1000);
  step.set_seconds(seconds);
  return step;
}

class ProgressTest : public testing::Test {
 protected:
  std::vector<std::string> Lines() const {
    return absl::StrSplit(steps_.str(), '\n', absl::SkipEmpty());
  }

  std::ostringstream steps_, messages_;
  Progress progress_{steps_, messages_};
};

TEST_F(ProgressTest, ALineHasTheRateAndTheTimeLeft) {
  progress_.SetTotalSteps(2001);
  progress_.OnStep(AppliedStep(1, 2));
  EXPECT_EQ(steps_.str(),
            "step    1/2001  loss 2.5000  scale 1024  skips 0  500 tokens/s  1:06:40 left\n");
}

TEST_F(ProgressTest, AFastRunPrintsItsFirstStepEachTwentiethAndItsLast) {
  progress_.SetTotalSteps(203);
  for (int step = 1; step <= 203; ++step) progress_.OnStep(AppliedStep(step, 0.01));
  const std::vector<std::string> lines = Lines();
  ASSERT_EQ(lines.size(), 22);
  EXPECT_THAT(lines[1], StartsWith("step  10/203"));
  EXPECT_THAT(lines[21], StartsWith("step 203/203"));
}

TEST_F(ProgressTest, ASlowRunPrintsEveryHalfMinute) {
  progress_.SetTotalSteps(9000);
  for (int step = 1; step <= 8; ++step) progress_.OnStep(AppliedStep(step, 10));
  EXPECT_THAT(Lines(), ElementsAre(HasSubstr(" 1/"), HasSubstr(" 4/"), HasSubstr(" 7/")));
}

TEST_F(ProgressTest, EverySkipIsPrintedWithItsReason) {
  progress_.SetTotalSteps(9000);
  progress_.OnStep(AppliedStep(1, 1));
  v1::StepRecord skipped = AppliedStep(2, 1);
  skipped.mutable_decision()->set_apply(false);
  skipped.mutable_decision()->set_reason(v1::SKIP_REASON_GRADIENT_OVERFLOW);
  progress_.OnStep(skipped);
  EXPECT_EQ(Lines().back(), "step    2/9000  skipped at scale 1024: gradient_overflow");
}

TEST_F(ProgressTest, TheLiveLineIsCutToTheTerminalAndErasedBeforeAMessage) {
  progress_.SetTotalSteps(9);
  progress_.OnStep(AppliedStep(1, 1));
  steps_.str("");
  progress_.DrawLiveLine(0);
  EXPECT_EQ(steps_.str(), "");
  progress_.DrawLiveLine(8);
  progress_.OnMessage("one");
  progress_.OnMessage("two");
  EXPECT_EQ(steps_.str(), "\rstep 1/9\x1b[K\r\x1b[K");
  EXPECT_EQ(messages_.str(), "one\ntwo\n");
}

}  // namespace
}  // namespace lockstep
