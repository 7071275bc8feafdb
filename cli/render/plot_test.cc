#include "cli/render/plot.h"

#include <cmath>

#include "absl/strings/str_split.h"
#include "gmock/gmock.h"
#include "gtest/gtest.h"

namespace lockstep {
namespace {

using testing::HasSubstr;
using testing::Not;

v1::StepRecord StepWithLoss(int64_t number, double loss, bool applied = true) {
  v1::StepRecord step;
  step.mutable_decision()->set_step(number);
  step.mutable_decision()->set_apply(applied);
  step.mutable_decision()->set_loss_scale(65536);
  step.set_loss(loss);
  step.set_grad_norm(0.5);
  return step;
}

size_t Occurrences(const std::string& text, std::string_view part) {
  return std::vector<std::string_view>(absl::StrSplit(text, part)).size() - 1;
}

TEST(Plot, ASingleSpikeOrSkipShowsInALongRun) {
  constexpr int64_t kSteps = 100'000;
  Plot plot(kSteps, 0);
  for (int64_t step = 1; step <= kSteps; ++step)
    plot.Add(StepWithLoss(step, step == 50'010 ? 800 : 0, /*applied=*/step != 70'010));
  const std::string svg = plot.ToSvg();
  EXPECT_THAT(svg, HasSubstr(">800</text>"));
  EXPECT_THAT(svg, HasSubstr(" 449.0,30.0 "));  // Half way along, at the top of the first panel.
  EXPECT_THAT(svg, HasSubstr(" 1 skipped"));
  EXPECT_EQ(Occurrences(svg, "<circle"), 1);
  EXPECT_LT(svg.size(), 50'000);
}

TEST(Plot, ValuesThatAreNotFiniteAreLeftOut) {
  Plot plot(3, 0);
  plot.Add(StepWithLoss(1, 2));
  plot.Add(StepWithLoss(2, NAN, /*applied=*/false));
  plot.Add(StepWithLoss(3, INFINITY, /*applied=*/false));
  EXPECT_THAT(plot.ToSvg(), HasSubstr("points=\"328.0,160.0 \""));
}

TEST(Plot, StepsAfterTheLastAreIgnored) {
  Plot plot(1, 0);
  plot.Add(StepWithLoss(1, 2));
  const std::string before = plot.ToSvg();
  plot.Add(StepWithLoss(2, 9, /*applied=*/false));
  EXPECT_EQ(plot.ToSvg(), before);
}

TEST(Plot, TheLossScaleIsLabelledInPowersOfTwo) {
  Plot plot(1, 0);
  plot.Add(StepWithLoss(1, 2));
  EXPECT_THAT(plot.ToSvg(), testing::AllOf(HasSubstr(">65536<"), HasSubstr(">131072<")));
}

TEST(Plot, TheClipNormIsDrawnOnlyIfThereIsOne) {
  EXPECT_THAT(Plot(5, 1.5).ToSvg(),
              testing::AllOf(HasSubstr("clipped above 1.5"), HasSubstr("stroke-dasharray")));
  EXPECT_THAT(Plot(5, 0).ToSvg(), Not(HasSubstr("stroke-dasharray")));
}

TEST(Plot, ARunWithNoStepsHasThreeEmptyPanels) {
  const std::string svg = Plot(0, 0).ToSvg();
  EXPECT_EQ(Occurrences(svg, "points=\"\""), 3);
  EXPECT_THAT(svg, Not(HasSubstr("nan")));
}

}  // namespace
}  // namespace lockstep
