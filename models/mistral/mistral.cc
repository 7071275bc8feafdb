// Mistral: a Llama with no biases, and a sliding window.
#include "models/family.h"
#include "models/llama/layer_attention.h"
#include "models/llama/llama.h"
#include "models/llama/rope.h"

namespace lockstep::mistral {
namespace {

v1::ModelConfig ReadConfig(ConfigReader& config) {
  v1::ModelConfig model = llama::ReadConfig(
      config, {.class_prefix = "Mistral", .default_positions = 131072, .default_kv_heads = 8});
  config.OneOf("attention_bias", {false});
  config.OneOf("mlp_bias", {false});
  config.OneOf("use_sliding_window", {false});
  model.set_sliding_window(llama::ReadWindow(config, 4096));
  const v1::ModelConfig::Rope rope = llama::ReadRope(config, llama::kDefaultTheta, model);
  // Where all layers slide and YaRN is off, `sliding_window` says it all, as in stored runs.
  const bool per_layer = model.sliding_window() > 0 && rope.attention_factor() > 0;
  const auto slides = [&](int) { return per_layer; };
  llama::StoreAttention(
      {rope}, llama::ReadLayerWindows(config, model.layers(), model.sliding_window(), slides),
      model);
  return model;
}

}  // namespace

Family Definition() {
  return {.model_type = "mistral",
          .transformers_class = "MistralForCausalLM",
          .read_config = ReadConfig,
          .describe = llama::Describe,
          .legacy_enum = v1::ModelConfig::FAMILY_LLAMA};
}

}  // namespace lockstep::mistral
