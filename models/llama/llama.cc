#include "models/llama/llama.h"

#include "models/family.h"
#include "models/llama/layer_attention.h"
#include "models/llama/rope.h"

namespace lockstep::llama {
namespace {

using nlohmann::json;

void ReadSizes(ConfigReader& config, const Variation& variation, v1::ModelConfig& model) {
  // Every published config has these, so one that lacks any has it misspelt.
  for (const char* key : {"num_hidden_layers", "hidden_size", "num_attention_heads",
                          "intermediate_size", "vocab_size"}) {
    if (!config.Has(key)) config.Refuse(key, ". Add it.");
  }
  model.set_layers(config.Size("num_hidden_layers", 1, 1 << 10));
  model.set_width(config.Size("hidden_size", 2, 1 << 16));
  model.set_heads(config.Size("num_attention_heads", 1, 1 << 10));
  model.set_mlp_width(config.Size("intermediate_size", 1, 1 << 18));
  model.set_vocabulary(config.Size("vocab_size", 1, 1 << 22));
  model.set_positions(config.Size("max_position_embeddings", variation.default_positions, 1 << 24));

  // In transformers a null means one KV head for each head, whatever the family's default.
  const bool takes_default =
      variation.default_kv_heads > 0 && !config.values().contains("num_key_value_heads");
  model.set_kv_heads(config.Size(
      "num_key_value_heads", takes_default ? variation.default_kv_heads : model.heads(), 1 << 10));
  if (model.heads() % model.kv_heads() != 0)
    config.Refuse("num_key_value_heads", ", and ", model.kv_heads(), " do not divide the ",
                  model.heads(), " heads. Use a divisor.");

  const int head_width = variation.default_head_width > 0 ? variation.default_head_width
                                                          : model.width() / model.heads();
  model.set_head_width(config.Size("head_dim", head_width, 1 << 12));
  if (model.head_width() % 2 != 0 || model.head_width() == 0)
    config.Refuse("head_dim", ", and heads are ", model.head_width(),
                  " wide. Rotary positions need an even width.");
}

// As in Python, a negative id counts from the end of the vocabulary.
void ReadPaddingToken(ConfigReader& config, const Variation& variation, v1::ModelConfig& model) {
  const json fallback =
      variation.default_padding_token ? json(*variation.default_padding_token) : json();
  const json id = config.values().value("pad_token_id", fallback);
  if (id.is_null()) return;
  if (id.is_number_integer() && id >= -model.vocabulary() && id < model.vocabulary()) {
    model.set_padding_token((id.get<int>() + model.vocabulary()) % model.vocabulary());
  } else {
    config.Refuse("pad_token_id", ". Use a token of the vocabulary, or null.");
  }
}

// Related models change their function with these keys, and would otherwise train as a Llama.
void RefuseOtherLayers(ConfigReader& config, const Variation& variation) {
  config.OneOf(variation.activation_key, variation.activations);
  config.OneOf("partial_rotary_factor", {1});
  config.OneOf("rope_interleaved", {false});
  config.OneOf("architectures", {json::array({variation.class_prefix + "ForCausalLM"}),
                                 json::array({variation.class_prefix + "Model"}),
                                 json::array({variation.class_prefix + "TextModel"}),
                                 json::array({"LLaMAForCausalLM"})});
  for (const char* key :
       {"attn_logit_softcapping", "final_logit_softcapping", "attention_multiplier",
        "embedding_multiplier", "residual_multiplier", "logits_scaling", "clip_qkv",
        "num_local_experts", "num_experts", "qk_layernorm"}) {
    config.OneOf(key, {nullptr});
  }
}

v1::ModelConfig ReadLlamaConfig(ConfigReader& config) {
  v1::ModelConfig model = ReadConfig(config, {.class_prefix = "Llama"});
  model.set_qkv_bias(config.OneOf("attention_bias", {false, true}));
  model.set_out_bias(model.qkv_bias());
  model.set_mlp_bias(config.OneOf("mlp_bias", {false, true}));
  config.OneOf("sliding_window", {nullptr});
  config.OneOf("use_sliding_window", {false});
  config.OneOf("layer_types", {std::vector<std::string>(model.layers(), "full_attention")});
  StoreAttention({ReadRope(config, kDefaultTheta, model)}, std::vector<int>(model.layers()), model);
  return model;
}

NormConfig RmsNorm(std::string name, const v1::ModelConfig& model) {
  return {std::move(name), NormConfig::kRmsNorm, model.norm_epsilon()};
}

BlockConfig DescribeBlock(const v1::ModelConfig& model, int layer) {
  const std::string prefix = absl::StrCat("model.layers.", layer, ".");
  const auto linear = [&](std::vector<std::string> names, bool bias) {
    for (std::string& name : names) name.insert(0, prefix);
    return LinearConfig{std::move(names), LinearConfig::kLinear, bias, model.initializer_range()};
  };
  BlockConfig block = {
      .attention_norm = RmsNorm(prefix + "input_layernorm", model),
      .attention = {.qkv = linear({"self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"},
                                  model.qkv_bias()),
                    .out = linear({"self_attn.o_proj"}, model.out_bias())},
      .mlp_norm = RmsNorm(prefix + "post_attention_layernorm", model),
      .mlp = {.activation = MlpConfig::kSwiGlu,
              .width = model.mlp_width(),
              .up = linear({"mlp.gate_proj", "mlp.up_proj"}, model.mlp_bias()),
              .down = linear({"mlp.down_proj"}, model.mlp_bias())}};
  DescribeAttention(model, layer, block.attention);
  return block;
}

}  // namespace

v1::ModelConfig ReadConfig(ConfigReader& config, const Variation& variation) {
  v1::ModelConfig model;
  ReadSizes(config, variation, model);
  model.set_norm_epsilon(config.Real("rms_norm_eps", 1e-6));
  model.set_initializer_range(config.Real("initializer_range", 0.02));
  model.set_tied_head(
      config.OneOf("tie_word_embeddings", {variation.tied_by_default, !variation.tied_by_default}));
  ReadPaddingToken(config, variation, model);
  RefuseOtherLayers(config, variation);
  return model;
}

Architecture Describe(const v1::ModelConfig& model) {
  Architecture architecture = {
      .vocabulary = model.vocabulary(),
      .width = model.width(),
      .heads = model.heads(),
      .kv_heads = model.kv_heads(),
      .head_width = model.head_width(),
      .attention_scale = model.attention_scale(),
      .embedding = {.name = "model.embed_tokens", .deviation = model.initializer_range()},
      .head = {.norm = RmsNorm("model.norm", model), .name = "lm_head", .tied = model.tied_head()}};
  for (int layer = 0; layer < model.layers(); ++layer)
    architecture.blocks.push_back(DescribeBlock(model, layer));
  return architecture;
}

Family Definition() {
  return {.model_type = "llama",
          .transformers_class = "LlamaForCausalLM",
          .read_config = ReadLlamaConfig,
          .describe = Describe,
          .legacy_enum = v1::ModelConfig::FAMILY_LLAMA};
}

}  // namespace lockstep::llama
