// Qwen3: a Llama with an RMS norm on each query head and each key head.
#include "models/family.h"
#include "models/llama/layer_attention.h"
#include "models/llama/llama.h"
#include "models/llama/rope.h"

namespace lockstep::qwen3 {
namespace {

v1::ModelConfig ReadConfig(ConfigReader& config) {
  v1::ModelConfig model = llama::ReadConfig(config, {.class_prefix = "Qwen3",
                                                     .default_positions = 32768,
                                                     .default_kv_heads = 32,
                                                     .default_head_width = 128});
  model.set_qkv_bias(config.OneOf("attention_bias", {false, true}));
  model.set_out_bias(model.qkv_bias());
  config.OneOf("mlp_bias", {false});
  const v1::ModelConfig::Rope rope = llama::ReadRope(config, llama::kDefaultTheta, model);
  llama::StoreAttention({rope}, llama::ReadQwenWindows(config, model.layers()), model);
  return model;
}

Architecture Describe(const v1::ModelConfig& model) {
  Architecture architecture = llama::Describe(model);
  for (int layer = 0; layer < model.layers(); ++layer) {
    const std::string prefix = absl::StrCat("model.layers.", layer, ".self_attn.");
    architecture.blocks[layer].attention.qk_norm = {.query_name = prefix + "q_norm",
                                                    .key_name = prefix + "k_norm",
                                                    .epsilon = model.norm_epsilon()};
  }
  return architecture;
}

}  // namespace

Family Definition() {
  return {.model_type = "qwen3",
          .transformers_class = "Qwen3ForCausalLM",
          .read_config = ReadConfig,
          .describe = Describe};
}

}  // namespace lockstep::qwen3
