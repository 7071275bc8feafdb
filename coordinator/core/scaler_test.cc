#include "coordinator/core/scaler.h"

#include <fstream>

#include "base/testing.h"
#include "job/job_file.h"
#include "nlohmann/json.hpp"

namespace lockstep {
namespace {

Scaler ScalerWith(const std::string& yaml, v1::Precision precision = v1::PRECISION_FP16) {
  v1::LossScaleSpec spec = DefaultJobSpec().loss_scale();
  Places places;
  CHECK_OK(MergeYaml(yaml, "test", spec, places));
  return {spec, precision};
}

// `events` has an X for each overflow, and a dot for each clean step.
v1::ScalerState Play(const Scaler& scaler, std::string_view events,
                     std::vector<double>* used = nullptr) {
  v1::ScalerState state = scaler.Initial();
  for (const char event : events) {
    if (used != nullptr) used->push_back(state.scale());
    state = event == 'X' ? scaler.AfterOverflow(state) : scaler.AfterCleanStep(state);
  }
  return state;
}

// The traces were recorded from PyTorch's, Megatron's and DeepSpeed's own scalers.
TEST(Scaler, UsesTheScalesThatTheOriginalsDo) {
  std::ifstream file("coordinator/core/testdata/scaler_traces.jsonl");
  int traces = 0;
  for (std::string line; std::getline(file, line); ++traces) {
    const auto trace = nlohmann::json::parse(line);
    std::vector<double> used;
    Play(ScalerWith(trace["loss_scale"].dump()), trace["events"].get<std::string>(), &used);
    EXPECT_EQ(used, trace["scale_used"].get<std::vector<double>>()) << trace["loss_scale"];
  }
  EXPECT_EQ(traces, 6);
}

TEST(Scaler, StaysWithinItsBounds) {
  EXPECT_EQ(Play(ScalerWith("growth_interval: 1"), std::string(10'000, '.')).scale(), 0x1p32);
  EXPECT_EQ(Play(ScalerWith("min: 3"), std::string(100, 'X')).scale(), 3);
}

TEST(Scaler, AutoScalesOnlyFp16ButANamedPolicyHoldsAnywhere) {
  EXPECT_EQ(Play(ScalerWith(""), "X").scale(), 32768);
  EXPECT_EQ(Play(ScalerWith("growth_interval: 1", v1::PRECISION_BF16), "X...").scale(), 1);
  EXPECT_EQ(Play(ScalerWith("policy: dynamic", v1::PRECISION_FP32), "X").scale(), 32768);
  EXPECT_EQ(Play(ScalerWith("{policy: static, growth_interval: 1}"), "X...X").scale(), 65536);
}

TEST(Scaler, DivergesOnlyOnSkipsInARowAtAScaleThatCannotFall) {
  const Scaler scaler = ScalerWith("{initial: 4, halt_after: 3}");
  EXPECT_FALSE(scaler.Diverged(Play(scaler, "XXXX")));  // At 4, 2, 1 and 1.
  EXPECT_TRUE(scaler.Diverged(Play(scaler, "XXXXX")));
  EXPECT_FALSE(scaler.Diverged(Play(scaler, "XXXX.XX")));
  const Scaler fixed = ScalerWith("{policy: static, halt_after: 3}");
  EXPECT_TRUE(fixed.Diverged(Play(fixed, "XXX")));
}

}  // namespace
}  // namespace lockstep
