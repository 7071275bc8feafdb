// The config.json of Llama, and of Mistral and Qwen2, which differ by defaults and biases.
#include <cmath>
#include <numbers>
#include <optional>

#include "models/config_reader.h"

namespace lockstep {
namespace {

using nlohmann::json;

struct Rope {
  double theta = 10000;
  std::string type = "default";
  double factor = 1, low = 1, high = 4, original_positions = 0;

  // Llama 3 slows the waves that are long beside its first context, keeps the short, and blends
  // between.
  double Frequency(int pair, int head_width) const {
    const double plain = std::pow(theta, -2.0 * pair / head_width);
    if (type != "llama3") return type == "linear" ? plain / factor : plain;
    const double turns = original_positions * plain / (2 * std::numbers::pi);
    return std::lerp(plain / factor, plain, std::clamp((turns - low) / (high - low), 0.0, 1.0));
  }
};

double Positive(Config& config, const std::string& key, std::optional<double> fallback) {
  const double value = config.Real(key, fallback.value_or(0));
  if (value <= 0) config.Refuse(key, ". Give a number above 0.");
  return value > 0 ? value : 1;
}

void ReadRopeSettings(Config& config, Rope& rope) {
  rope.theta = Positive(config, "rope_theta", rope.theta);
  rope.type = config.OneOf(config.Either("rope_type", "type"), {"default", "llama3", "linear"});
  config.OneOf("partial_rotary_factor", {1});
  std::vector<std::string> known = {"rope_theta", "rope_type", "type", "partial_rotary_factor"};
  const auto required = [&](const std::string& key) {
    return Positive(config, known.emplace_back(key), std::nullopt);
  };
  if (rope.type != "default") rope.factor = required("factor");
  if (rope.type == "llama3") {
    rope.low = required("low_freq_factor");
    rope.high = required("high_freq_factor");
    rope.original_positions = required("original_max_position_embeddings");
    if (rope.high <= rope.low)
      config.Refuse("high_freq_factor", ". Use more than low_freq_factor.");
  }
  for (const auto& [key, value] : config.values().items()) {
    if (std::ranges::find(known, key) == known.end())
      config.Refuse(key, ", which Lockstep does not implement for ", rope.type,
                    " rotary positions. Remove it.");
  }
}

// transformers 5 puts it all in `rope_parameters`, and lets the older `rope_scaling` override that.
void ReadRope(Config& config, v1::ModelConfig& model) {
  Rope rope = {.theta = Positive(config, "rope_theta", 10000)};
  if (config.Has("rope_scaling") && config.Has("rope_parameters") &&
      config.values()["rope_scaling"] != config.values()["rope_parameters"])
    config.Refuse("rope_scaling", ", and rope_parameters differs from it. Keep one of the two.");
  if (const std::string key = config.Either("rope_scaling", "rope_parameters"); config.Has(key))
    config.Within(key, [&](Config& inner) { ReadRopeSettings(inner, rope); });
  config.OneOf("partial_rotary_factor", {1});
  config.OneOf("rope_interleaved", {false});
  for (int pair = 0; pair < model.head_width() / 2; ++pair)
    model.add_rope_frequencies(rope.Frequency(pair, model.head_width()));
}

}  // namespace

v1::ModelConfig ReadLlamaConfig(Config& config, const std::string& model_type) {
  const bool mistral = model_type == "mistral", qwen = model_type == "qwen2";
  v1::ModelConfig model;
  model.set_family(v1::ModelConfig::FAMILY_LLAMA);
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
  const bool kv_unsaid = !config.values().contains("num_key_value_heads");
  model.set_kv_heads(config.Size("num_key_value_heads",
                                 kv_unsaid && mistral ? 8
                                 : kv_unsaid && qwen  ? 32
                                                      : model.heads(),
                                 1 << 10));
  model.set_head_width(config.Size("head_dim", model.width() / model.heads(), 1 << 12));
  model.set_positions(config.Size("max_position_embeddings",
                                  mistral ? 131072
                                  : qwen  ? 32768
                                          : 2048,
                                  1 << 24));
  model.set_norm_epsilon(config.Real("rms_norm_eps", 1e-6));
  model.set_initializer_range(config.Real("initializer_range", 0.02));
  model.set_tied_head(config.OneOf("tie_word_embeddings", {false, true}));
  if (config.Has("pad_token_id")) {
    const json& id = config.values()["pad_token_id"];
    if (id.is_number_integer() && id >= -model.vocabulary() && id < model.vocabulary()) {
      model.set_padding_token((id.get<int>() + model.vocabulary()) % model.vocabulary());
    } else {
      config.Refuse("pad_token_id", ". Use a token of the vocabulary, or null.");
    }
  }
  if (model.heads() % model.kv_heads() != 0)
    config.Refuse("num_key_value_heads", ", and ", model.kv_heads(), " do not divide the ",
                  model.heads(), " heads. Use a divisor.");
  if (model.head_width() % 2 != 0 || model.head_width() == 0)
    config.Refuse("head_dim", ", and heads are ", model.head_width(),
                  " wide. Rotary positions need an even width.");

  const std::vector<json> biases =
      mistral || qwen ? std::vector<json>{qwen} : std::vector<json>{false, true};
  model.set_qkv_bias(config.OneOf("attention_bias", biases));
  model.set_out_bias(model.qkv_bias() && !qwen);
  model.set_mlp_bias(config.OneOf("mlp_bias", mistral || qwen ? std::vector<json>{false} : biases));
  if (mistral)
    model.set_sliding_window(config.Size(
        "sliding_window", config.values().contains("sliding_window") ? 0 : 4096, 1 << 24));
  if (!mistral && !qwen) config.OneOf("sliding_window", {nullptr});
  config.OneOf("use_sliding_window", {false});
  config.OneOf("layer_types", {std::vector<std::string>(model.layers(), "full_attention")});
  config.OneOf("hidden_act", {"silu", "swish"});
  const std::string name = mistral ? "Mistral" : qwen ? "Qwen2" : "Llama";
  config.OneOf("architectures", {json::array({name + "ForCausalLM"}), json::array({name + "Model"}),
                                 json::array({"LLaMAForCausalLM"})});
  for (const char* key :
       {"attn_logit_softcapping", "final_logit_softcapping", "attention_multiplier",
        "embedding_multiplier", "residual_multiplier", "logits_scaling", "clip_qkv",
        "num_local_experts", "num_experts", "qk_layernorm"}) {
    config.OneOf(key, {nullptr});
  }
  ReadRope(config, model);
  return model;
}

}  // namespace lockstep
