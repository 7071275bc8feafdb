// What each family makes of the keys for windows and rotary positions. tests/crosscheck compares
// the same kinds of config with transformers itself.
#include "models/model_config.h"

#include "base/testing.h"
#include "models/family.h"

namespace lockstep {
namespace {

using testing::DoubleNear;
using testing::Each;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::Pointwise;

// `keys` are added to a small model of four layers.
absl::StatusOr<v1::ModelConfig> Read(std::string_view model_type, std::string_view keys) {
  const ScratchFolder folder;
  std::vector<std::string> notices;
  return ReadModelConfig(
      folder.Write("config.json", absl::StrCat(R"({"model_type": ")", model_type, R"(",
          "num_hidden_layers": 4, "hidden_size": 16, "num_attention_heads": 2, "head_dim": 8,
          "num_key_value_heads": 1, "intermediate_size": 8, "vocab_size": 9, "pad_token_id": 0)",
                                               keys.empty() ? "" : ", ", keys, "}")),
      notices);
}

Architecture Describe(std::string_view model_type, std::string_view keys) {
  return ArchitectureOf(Read(model_type, keys).value());
}

std::vector<int64_t> WindowsOf(std::string_view model_type, std::string_view keys) {
  std::vector<int64_t> windows;
  for (const BlockConfig& block : Describe(model_type, keys).blocks)
    windows.push_back(block.attention.window);
  return windows;
}

constexpr char kSecondSlides[] = R"("sliding_window": 5, "layer_types":
    ["full_attention", "sliding_attention", "full_attention", "full_attention"])";
constexpr char kNoneSlides[] = R"("sliding_window": 5, "layer_types":
    ["full_attention", "full_attention", "full_attention", "full_attention"])";

TEST(ModelConfig, EachFamilyHasItsOwnRuleForWindows) {
  EXPECT_THAT(WindowsOf("mistral", ""), Each(4096));
  EXPECT_THAT(WindowsOf("mistral", R"("sliding_window": null)"), Each(0));
  EXPECT_THAT(WindowsOf("mistral", R"("rope_scaling": {"type": "yarn", "factor": 2})"), Each(4096));
  EXPECT_THAT(WindowsOf("qwen2", R"("sliding_window": 5, "max_window_layers": 0)"), Each(0));
  EXPECT_THAT(WindowsOf("qwen3", R"("use_sliding_window": true, "max_window_layers": 3)"),
              ElementsAre(0, 0, 0, 4096));
  EXPECT_THAT(WindowsOf("gemma3_text", R"("sliding_window": 5, "sliding_window_pattern": 3)"),
              ElementsAre(5, 5, 0, 5));
  EXPECT_THAT(WindowsOf("smollm3", R"("use_sliding_window": true, "sliding_window": 5)"),
              ElementsAre(0, 0, 0, 5));
}

TEST(ModelConfig, LayerTypesOverrideThatRule) {
  for (const char* family : {"mistral", "gemma3_text", "smollm3"}) {
    EXPECT_THAT(WindowsOf(family, kSecondSlides), ElementsAre(0, 5, 0, 0)) << family;
    EXPECT_THAT(WindowsOf(family, kNoneSlides), Each(0)) << family;
  }
}

// A run compares the model that it has stored with the one that it reads on a resume.
TEST(ModelConfig, WhatReleasedFieldsCanSayIsStoredInThem) {
  for (const auto& [family, keys, window] :
       {std::tuple{"mistral", R"("sliding_window": 5)", 5},
        {"mistral", kNoneSlides, 5},
        {"qwen2", kNoneSlides, 0},
        {"llama", R"("rope_scaling": {"type": "linear", "factor": 2})", 0}}) {
    ASSERT_OK_AND_ASSIGN(const v1::ModelConfig model, Read(family, keys));
    EXPECT_EQ(model.sliding_window(), window) << keys;
    EXPECT_EQ(model.rope_frequencies_size(), 4) << keys;
    EXPECT_EQ(model.ropes_size() + model.layer_attention_size(), 0) << keys;
  }
}

TEST(ModelConfig, SmolLm3LeavesSomeLayersUnrotated) {
  const auto pairs = [](std::string_view keys) {
    std::vector<size_t> counts;
    for (const BlockConfig& block : Describe("smollm3", keys).blocks)
      counts.push_back(block.attention.rope_frequencies.size());
    return counts;
  };
  EXPECT_THAT(pairs(R"("no_rope_layer_interval": 2)"), ElementsAre(4, 0, 4, 0));
  EXPECT_THAT(pairs(R"("no_rope_layers": [0, 1, 1, 1])"), ElementsAre(0, 4, 4, 4));
}

// The expected values are those of transformers.
TEST(ModelConfig, YarnStretchesTheSlowPairsAndTheContext) {
  ASSERT_OK_AND_ASSIGN(const v1::ModelConfig model, Read("qwen2", R"(
      "max_position_embeddings": 2048, "rope_scaling": {"type": "yarn", "factor": 4})"));
  const AttentionConfig attention = ArchitectureOf(model).blocks[0].attention;
  EXPECT_THAT(attention.rope_frequencies,
              Pointwise(DoubleNear(1e-9), {1.0, 0.1, 0.00625, 0.00025}));
  EXPECT_NEAR(attention.rope_factor, 1.1386294361, 1e-9);
  EXPECT_EQ(model.positions(), 8192);
}

TEST(ModelConfig, Gemma3sOldAndNewSpellingsAgree) {
  ASSERT_OK_AND_ASSIGN(v1::ModelConfig before, Read("gemma3_text", R"("rope_theta": 500,
      "rope_local_base_freq": 70, "rope_scaling": {"rope_type": "linear", "factor": 8})"));
  ASSERT_OK_AND_ASSIGN(v1::ModelConfig now, Read("gemma3_text", R"("rope_parameters": {
      "sliding_attention": {"rope_type": "default", "rope_theta": 70},
      "full_attention": {"rope_type": "linear", "factor": 8, "rope_theta": 500}})"));
  EXPECT_EQ(now.ropes(0).frequencies(0), 0.125);
  before.clear_config_json();
  now.clear_config_json();
  EXPECT_EQ(before.SerializeAsString(), now.SerializeAsString());
}

TEST(ModelConfig, WhatIsNotImplementedIsRefusedByName) {
  for (const auto& [family, keys, message] : {
           std::tuple{"gemma3_text", R"("final_logit_softcapping": 30)",
                      "final_logit_softcapping is 30"},
           {"gemma3_text", R"("use_bidirectional_attention": true)",
            "use_bidirectional_attention is"},
           {"gemma3_text", R"("hidden_activation": "gelu")", "hidden_activation is"},
           {"gemma3_text", R"("sliding_window": null)", "layer 0 has sliding attention"},
           {"gemma3_text", R"("rope_parameters": {"rope_theta": 5})", "for each type of layer"},
           {"gemma3_text", R"("rope_scaling": {"type": "linear", "factor": 2})",
            "Name the key rope_type"},
           {"gemma3", R"("text_config": {}, "vision_config": {})", "a multimodal model"},
           {"qwen3", kSecondSlides, "use_sliding_window is missing"},
           {"mistral", R"("layer_types": ["sliding_attention"])", "each of the 4 layers"},
           {"mistral", R"("layer_types": ["a", "a", "a", "a"])", "does not implement \"a\""},
           {"smollm3", R"("no_rope_layers": [1, 2, 1, 1])", "no_rope_layers is"},
           {"llama", R"("rope_scaling": {"type": "yarn"})", "factor is missing"},
           {"llama", R"("is_causal": false)", "is_causal is false"},
           {"llama", R"("per_layer_config": {"0": {"head_dim": 4}})", "per_layer_config is"},
       }) {
    EXPECT_THAT(Read(family, keys).status().message(), HasSubstr(message));
  }
}

}  // namespace
}  // namespace lockstep
