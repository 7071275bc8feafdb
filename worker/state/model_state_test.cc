#include "worker/state/model_state.h"

#include "base/testing.h"
#include "models/family.h"

namespace lockstep {
namespace {

// Every tensor's size is a multiple of 512, so no layout here needs padding.
Architecture Llama() {
  v1::ModelConfig model;
  model.set_family(v1::ModelConfig::FAMILY_LLAMA);
  model.set_layers(2);
  model.set_width(512);
  model.set_heads(4);
  model.set_kv_heads(4);
  model.set_head_width(128);
  model.set_mlp_width(1024);
  model.set_vocabulary(256);
  return ArchitectureOf(model);
}
constexpr int64_t kBlock = 4 * 512 * 512 + 3 * 512 * 1024 + 2 * 512;
constexpr int64_t kAll = 2 * kBlock + 2 * 256 * 512 + 512;

Inventory Plan(const Architecture& model, const std::vector<std::string>& slots,
               const Position& position = {}) {
  v1::JobSpec spec;
  spec.set_precision(v1::PRECISION_BF16);
  MemoryPlan plan;
  const ModelState state(model, spec, position, slots, plan);
  return plan.inventory();
}

TEST(ModelState, HoldsFourBytesAParameterForEachSlotThatTheOptimizerDeclares) {
  EXPECT_EQ(Plan(Llama(), {})[Use::kOptimizer], 0);
  EXPECT_EQ(Plan(Llama(), {"momentum"})[Use::kOptimizer], 4 * kAll);
  EXPECT_EQ(Plan(Llama(), {"a", "b", "c"})[Use::kOptimizer], 12 * kAll);
}

TEST(ModelState, FrozenParametersHaveWeightsAndNothingElse) {
  Architecture model = Llama();
  model.frozen = {"model.layers.1.*"};
  const Inventory bytes = Plan(model, {"m", "v"});
  EXPECT_EQ(bytes[Use::kWeights], 2 * kAll);
  EXPECT_EQ(bytes[Use::kGradients], 4 * (kAll - kBlock));
  EXPECT_EQ(bytes[Use::kMaster], 4 * (kAll - kBlock));
  EXPECT_EQ(bytes[Use::kOptimizer], 8 * (kAll - kBlock));
}

TEST(ModelState, OnlyZero3ShardsFrozenWeights) {
  Architecture model = Llama();
  model.frozen = {"*"};
  EXPECT_EQ(Plan(model, {"m"}, {.zero = 2, .shard = {1, 4}}).model_state(), 2 * kAll);
  EXPECT_EQ(Plan(model, {"m"}, {.zero = 3, .shard = {1, 4}}).model_state(), 2 * kAll / 4);
}

}  // namespace
}  // namespace lockstep
