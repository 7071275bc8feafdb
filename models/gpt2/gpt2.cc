// GPT-2: learned positions, layer norms, a GELU MLP, and a bias in every layer.
#include <algorithm>
#include <cmath>

#include "absl/strings/str_join.h"
#include "models/config_reader.h"
#include "models/family.h"

namespace lockstep::gpt2 {
namespace {

using nlohmann::json;

v1::ModelConfig ReadConfig(ConfigReader& config) {
  v1::ModelConfig model;
  // transformers lets the common name of a size override GPT-2's own.
  const std::string heads = config.Either("num_attention_heads", "n_head");
  model.set_layers(config.Size(config.Either("num_hidden_layers", "n_layer"), 12, 1 << 10));
  model.set_width(config.Size(config.Either("hidden_size", "n_embd"), 768, 1 << 16));
  model.set_heads(config.Size(heads, 12, 1 << 10));
  model.set_kv_heads(model.heads());
  model.set_head_width(model.width() / model.heads());
  model.set_mlp_width(config.Size("n_inner", 4 * model.width(), 1 << 18));
  model.set_vocabulary(config.Size("vocab_size", 50257, 1 << 22));
  model.set_positions(
      config.Size(config.Either("max_position_embeddings", "n_positions"), 1024, 1 << 20));
  model.set_norm_epsilon(config.Real("layer_norm_epsilon", 1e-5));
  model.set_initializer_range(config.Real("initializer_range", 0.02));
  model.set_tied_head(config.OneOf("tie_word_embeddings", {true, false}));
  if (model.width() % model.heads() != 0) {
    config.Refuse(heads, ", and ", model.heads(), " heads do not divide the width, ", model.width(),
                  ". Use a divisor.");
  }

  // These are all names for the tanh form of GELU.
  config.OneOf("activation_function", {"gelu_new", "gelu_pytorch_tanh", "gelu_fast"});
  config.OneOf("scale_attn_weights", {true});
  config.OneOf("scale_attn_by_inverse_layer_idx", {false});
  config.OneOf("add_cross_attention", {false});
  config.OneOf("pruned_heads", {json::object()});
  config.OneOf("architectures", {json::array({"GPT2LMHeadModel"}), json::array({"GPT2Model"})});
  for (const char* key : {"rope_scaling", "rope_parameters", "rope_theta", "sliding_window"})
    config.OneOf(key, {nullptr});

  // transformers takes any key, so a misspelt size would silently get the default.
  for (const auto& [key, value] : config.values().items()) {
    constexpr std::string_view kKnown[] = {"n_layer",     "n_embd", "n_head",   "n_inner",
                                           "n_positions", "n_ctx",  "n_special"};
    if (key.starts_with("n_") && std::ranges::find(kKnown, key) == std::end(kKnown))
      config.Refuse(key, ", but GPT-2 has no such size. Use one of ", absl::StrJoin(kKnown, ", "),
                    ".");
  }
  for (const char* key : {"attn_pdrop", "embd_pdrop", "resid_pdrop"}) config.Dropout(key, 0.1);
  return model;
}

NormConfig LayerNorm(std::string name, const v1::ModelConfig& model) {
  return {std::move(name), NormConfig::kLayerNorm, model.norm_epsilon()};
}

BlockConfig DescribeBlock(const v1::ModelConfig& model, int layer) {
  const std::string prefix = absl::StrCat("transformer.h.", layer, ".");
  const auto linear = [&](const char* name, double deviation) {
    return LinearConfig{{prefix + name}, LinearConfig::kConv1D, /*bias=*/true, deviation};
  };
  const double deviation = model.initializer_range();
  // The layers that add to the residual stream start smaller, the more of them there are.
  const double residual_deviation = deviation / std::sqrt(2.0 * model.layers());
  return {.attention_norm = LayerNorm(prefix + "ln_1", model),
          .attention = {.qkv = linear("attn.c_attn", deviation),
                        .out = linear("attn.c_proj", residual_deviation)},
          .mlp_norm = LayerNorm(prefix + "ln_2", model),
          .mlp = {.activation = MlpConfig::kGelu,
                  .width = model.mlp_width(),
                  .up = linear("mlp.c_fc", deviation),
                  .down = linear("mlp.c_proj", residual_deviation)},
          .biases_last = false};
}

Architecture Describe(const v1::ModelConfig& model) {
  Architecture architecture = {.vocabulary = model.vocabulary(),
                               .width = model.width(),
                               .heads = model.heads(),
                               .kv_heads = model.heads(),
                               .head_width = model.width() / model.heads(),
                               .embedding = {.name = "transformer.wte",
                                             .positions = {{"transformer.wpe", model.positions()}},
                                             .deviation = model.initializer_range()},
                               .head = {.norm = LayerNorm("transformer.ln_f", model),
                                        .name = "lm_head",
                                        .tied = model.tied_head()}};
  for (int layer = 0; layer < model.layers(); ++layer)
    architecture.blocks.push_back(DescribeBlock(model, layer));
  return architecture;
}

}  // namespace

Family Definition() {
  return {.model_type = "gpt2",
          .transformers_class = "GPT2LMHeadModel",
          .read_config = ReadConfig,
          .describe = Describe,
          .legacy_enum = v1::ModelConfig::FAMILY_GPT2};
}

}  // namespace lockstep::gpt2
