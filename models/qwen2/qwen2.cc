// Qwen2 and Qwen2.5: a Llama with a bias on the query, the key and the value.
#include "models/family.h"
#include "models/llama/layer_attention.h"
#include "models/llama/llama.h"
#include "models/llama/rope.h"

namespace lockstep::qwen2 {
namespace {

v1::ModelConfig ReadConfig(ConfigReader& config) {
  v1::ModelConfig model = llama::ReadConfig(
      config, {.class_prefix = "Qwen2", .default_positions = 32768, .default_kv_heads = 32});
  model.set_qkv_bias(config.OneOf("attention_bias", {true}));
  config.OneOf("mlp_bias", {false});
  const v1::ModelConfig::Rope rope = llama::ReadRope(config, llama::kDefaultTheta, model);
  llama::StoreAttention({rope}, llama::ReadQwenWindows(config, model.layers()), model);
  return model;
}

}  // namespace

Family Definition() {
  return {.model_type = "qwen2",
          .transformers_class = "Qwen2ForCausalLM",
          .read_config = ReadConfig,
          .describe = llama::Describe,
          .legacy_enum = v1::ModelConfig::FAMILY_LLAMA};
}

}  // namespace lockstep::qwen2
