// Mistral: a Llama with no biases, and a sliding window that bounds the sequence length.
#include "models/family.h"
#include "models/llama/llama.h"

namespace lockstep::mistral {
namespace {

v1::ModelConfig ReadConfig(ConfigReader& config) {
  v1::ModelConfig model = llama::ReadConfig(
      config, {.class_prefix = "Mistral", .default_positions = 131072, .default_kv_heads = 8});
  config.OneOf("attention_bias", {false});
  config.OneOf("mlp_bias", {false});
  // A null turns the window off, and only a missing key gets the default.
  const int fallback = config.values().contains("sliding_window") ? 0 : 4096;
  model.set_sliding_window(config.Size("sliding_window", fallback, 1 << 24));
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
