#include "coordinator/core/decide.h"

#include <cmath>

#include "base/testing.h"
#include "google/protobuf/text_format.h"
#include "job/job_file.h"

namespace lockstep {
namespace {

class Tally : public testing::Test {
 protected:
  Tally() { spec_.set_steps(10); }

  // Decides the next step from each rank's vote, in text format.
  const v1::StepRecord& Step(const std::vector<std::string>& texts) {
    std::vector<v1::Vote> votes(texts.size());
    for (size_t rank = 0; rank < texts.size(); ++rank)
      CHECK(google::protobuf::TextFormat::ParseFromString(texts[rank], &votes[rank]));
    return last_ = Decide(spec_, scaler_, last_, votes);
  }

  v1::JobSpec spec_ = DefaultJobSpec();
  const Scaler scaler_{spec_.loss_scale(), v1::PRECISION_FP16};
  v1::StepRecord last_ = BeforeFirstStep(scaler_);
};

TEST_F(Tally, AddsTheRanksAndClips) {
  Step({"loss_sum: 6 tokens: 1 squared_norm: 9", "loss_sum: 2 tokens: 3 squared_norm: 16"});
  EXPECT_TRUE(last_.decision().apply());
  EXPECT_EQ(last_.loss(), 2);
  EXPECT_EQ(last_.grad_norm(), 5);
  EXPECT_EQ(last_.decision().clip_coefficient(), 1 / (5 + 1e-6));
  EXPECT_EQ(Step({"tokens: 1 squared_norm: 0.25"}).decision().clip_coefficient(), 1);
  spec_.mutable_optimizer()->set_clip_norm(0);
  EXPECT_EQ(Step({"tokens: 1 squared_norm: 1e42"}).decision().clip_coefficient(), 1);
}

TEST_F(Tally, OneOverflowSkipsEveryRankAndNamesOnlyItsSource) {
  Step({"tokens: 1 nonfinite_after_reduction: 'w'",
        "nonfinite_before_reduction: 'w' nonfinite_after_reduction: 'w'"});
  EXPECT_FALSE(last_.decision().apply());
  EXPECT_EQ(DescribeSkip(last_), "gradient_overflow, first seen on rank 1 in w");
  EXPECT_EQ(last_.origins_size(), 1);
  EXPECT_EQ(last_.decision().loss_scale(), 65536);
  EXPECT_EQ(last_.scaler().scale(), 32768);
}

TEST_F(Tally, GivesTheEarliestReason) {
  EXPECT_EQ(
      DescribeSkip(Step({"tokens: 1 nonfinite_loss: true", "nonfinite_before_reduction: 'w'"})),
      "nonfinite_loss, first seen on rank 0 in loss, and on 1 more");
  EXPECT_TRUE(std::isnan(last_.loss()));
  EXPECT_EQ(DescribeSkip(Step({"tokens: 1", "nonfinite_after_reduction: 'w'"})),
            "reduction_overflow, first seen on rank 1 in w");
  EXPECT_EQ(DescribeSkip(Step({"tokens: 1 squared_norm: nan"})), "reduction_overflow");
}

TEST_F(Tally, ABatchWithNoTokensLeavesTheScalerAlone) {
  Step({"tokens: 1"});
  EXPECT_EQ(DescribeSkip(Step({"", ""})), "no_tokens");
  EXPECT_EQ(last_.scaler().scale(), 65536);
  EXPECT_EQ(last_.scaler().growth_tracker(), 1);
}

TEST_F(Tally, SkipsAdvanceNeitherAdamNorTheSchedule) {
  spec_.mutable_optimizer()->set_lr(1);
  spec_.mutable_optimizer()->set_warmup_steps(100);
  for (const char event : std::string(".X..XX...."))
    Step({event == 'X' ? "tokens: 1 nonfinite_loss: true" : "tokens: 1"});
  EXPECT_EQ(last_.decision().step(), 10);
  EXPECT_EQ(last_.decision().adam_count(), 7);
  EXPECT_EQ(last_.decision().learning_rate(), 0.07);
}

TEST(LearningRate, WarmsUpAndThenFallsOrHolds) {
  v1::OptimizerSpec optimizer;
  optimizer.set_lr(3);
  optimizer.set_min_lr(1);
  optimizer.set_warmup_steps(2);
  EXPECT_EQ(LearningRate(optimizer, 1, 10), 1.5);
  EXPECT_EQ(LearningRate(optimizer, 2, 2), 3);
  EXPECT_DOUBLE_EQ(LearningRate(optimizer, 6, 10), 2);
  EXPECT_DOUBLE_EQ(LearningRate(optimizer, 10, 10), 1);
  optimizer.set_schedule(v1::OptimizerSpec::SCHEDULE_LINEAR);
  EXPECT_EQ(LearningRate(optimizer, 4, 10), 2.5);
  EXPECT_EQ(LearningRate(optimizer, 10, 10), 1);
  optimizer.set_schedule(v1::OptimizerSpec::SCHEDULE_CONSTANT);
  EXPECT_EQ(LearningRate(optimizer, 10, 10), 3);
}

// After the warm-up, the rate is min_lr + (lr - min_lr) * min(1, (steps - update) / decay_steps).
TEST(LearningRate, WsdWarmsUpHoldsAndFallsInALineOverTheLastSteps) {
  v1::OptimizerSpec optimizer;
  optimizer.set_schedule(v1::OptimizerSpec::SCHEDULE_WSD);
  optimizer.set_lr(3);
  optimizer.set_min_lr(1);
  optimizer.set_warmup_steps(2);
  optimizer.set_decay_steps(4);
  const auto rates = [&](int64_t steps) {
    std::vector<double> all;
    for (int64_t update = 1; update <= steps; ++update)
      all.push_back(LearningRate(optimizer, update, steps));
    return all;
  };
  EXPECT_THAT(rates(11), testing::ElementsAre(1.5, 3, 3, 3, 3, 3, 3, 2.5, 2, 1.5, 1));
  // In a job of just the warm-up and the decay, the rate is never held.
  EXPECT_THAT(rates(6), testing::ElementsAre(1.5, 3, 2.5, 2, 1.5, 1));
}

}  // namespace
}  // namespace lockstep
