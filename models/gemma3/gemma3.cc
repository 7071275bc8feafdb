// Gemma 3's language model. Beside a Llama it has norms on queries, keys and each half's output,
// gains that are stored less 1, a GeGLU MLP and a scaled embedding. Most of its layers have a
// sliding window, and rotary positions of their own.
#include <cmath>

#include "models/family.h"
#include "models/llama/layer_attention.h"
#include "models/llama/llama.h"
#include "models/llama/rope.h"

namespace lockstep::gemma3 {
namespace {

using nlohmann::json;
using Rope = v1::ModelConfig::Rope;

// Reads the settings of one type of layer, to which the older `rope_scaling` adds `scaling`.
Rope ReadRopeOf(ConfigReader& parameters, const std::string& layer_type, const json& scaling,
                double theta, v1::ModelConfig& model) {
  json settings =
      parameters.Has(layer_type) ? parameters.Object(layer_type) : json{{"rope_type", "default"}};
  settings.update(scaling);
  Rope rope;
  parameters.Within(settings, [&](ConfigReader& inner) {
    if (inner.Has("type") && inner.Has("rope_type") && settings["type"] != settings["rope_type"])
      inner.Refuse("type", ", which transformers passes over in Gemma 3. Name the key rope_type.");
    if (settings.value("truncate", json(true)) != true)
      inner.Refuse("truncate", ", which transformers passes over in Gemma 3. Remove it.");
    rope = llama::ReadRopeSettings(inner, theta, model);
  });
  return rope;
}

// Returns the rotary positions of the layers with full attention, and then those of the others.
std::vector<Rope> ReadRopes(ConfigReader& config, v1::ModelConfig& model) {
  const json scaling = config.Object("rope_scaling");
  const double full_theta = config.Positive("rope_theta", 1'000'000);
  const double sliding_theta = config.Positive("rope_local_base_freq", 10'000);
  std::vector<Rope> ropes;
  config.Within(config.Object("rope_parameters"), [&](ConfigReader& parameters) {
    for (const auto& [key, value] : parameters.values().items()) {
      if (key == "full_attention" || key == "sliding_attention") continue;
      parameters.Refuse(key, ", but Gemma 3 has rope_parameters for each type of layer. Move it ",
                        "into full_attention or sliding_attention there.");
    }
    ropes.push_back(ReadRopeOf(parameters, "full_attention", scaling, full_theta, model));
    ropes.push_back(
        ReadRopeOf(parameters, "sliding_attention", json::object(), sliding_theta, model));
  });
  return ropes;
}

v1::ModelConfig ReadConfig(ConfigReader& config) {
  v1::ModelConfig model =
      llama::ReadConfig(config, {.class_prefix = "Gemma3",
                                 .default_positions = 131072,
                                 .default_kv_heads = 4,
                                 .default_head_width = 256,
                                 .tied_by_default = true,
                                 .default_padding_token = 0,
                                 .activation_key = "hidden_activation",
                                 .activations = {"gelu_pytorch_tanh", "gelu_new", "gelu_fast"}});
  model.set_qkv_bias(config.OneOf("attention_bias", {false, true}));
  model.set_out_bias(model.qkv_bias());
  config.OneOf("mlp_bias", {false});
  config.OneOf("use_bidirectional_attention", {false});
  model.set_attention_scale(1 / std::sqrt(config.Positive("query_pre_attn_scalar", 256)));

  const int pattern = config.Size("sliding_window_pattern", 6, 1 << 20);
  const std::vector<int> windows =
      llama::ReadLayerWindows(config, model.layers(), llama::ReadWindow(config, 4096),
                              [&](int layer) { return (layer + 1) % pattern != 0; });
  std::vector<int> rope_of(windows.size());
  for (size_t layer = 0; layer < windows.size(); ++layer)
    rope_of[layer] = windows[layer] > 0 ? 1 : 0;
  llama::StoreAttention(ReadRopes(config, model), windows, model, rope_of);
  return model;
}

Architecture Describe(const v1::ModelConfig& model) {
  constexpr double kGainOffset = 1;
  Architecture architecture = llama::Describe(model);
  architecture.embedding.scale = std::sqrt(model.width());
  architecture.head.norm.gain_offset = kGainOffset;
  for (int layer = 0; layer < model.layers(); ++layer) {
    const std::string prefix = absl::StrCat("model.layers.", layer, ".");
    const auto norm = [&](const char* name) {
      return NormConfig{prefix + name, NormConfig::kRmsNorm, model.norm_epsilon(), kGainOffset};
    };
    BlockConfig& block = architecture.blocks[layer];
    block.attention_norm = norm("input_layernorm");
    block.attention.qk_norm = {.query_name = prefix + "self_attn.q_norm",
                               .key_name = prefix + "self_attn.k_norm",
                               .epsilon = model.norm_epsilon(),
                               .gain_offset = kGainOffset};
    block.attention_output_norm = norm("post_attention_layernorm");
    block.mlp_norm = norm("pre_feedforward_layernorm");
    block.mlp.activation = MlpConfig::kGeGlu;
    block.mlp_output_norm = norm("post_feedforward_layernorm");
  }
  return architecture;
}

}  // namespace

Family Definition() {
  return {.model_type = "gemma3_text",
          .transformers_class = "Gemma3ForCausalLM",
          .read_config = ReadConfig,
          .describe = Describe};
}

}  // namespace lockstep::gemma3
