#include "models/model_config.h"

#include <algorithm>

#include "absl/strings/str_join.h"
#include "base/status_macros.h"
#include "models/config_reader.h"
#include "storage/file.h"

namespace lockstep {
namespace {

using nlohmann::json;

constexpr int64_t kMaxConfigBytes = 1 << 20;

v1::ModelConfig ReadGpt2(Config& config) {
  v1::ModelConfig model;
  model.set_family(v1::ModelConfig::FAMILY_GPT2);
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
  return model;
}

}  // namespace

absl::StatusOr<v1::ModelConfig> ReadModelConfig(const std::filesystem::path& file,
                                                std::vector<std::string>& notices) {
  ASSIGN_OR_RETURN(const std::string text, ReadFile(file, kMaxConfigBytes));
  ASSIGN_OR_RETURN(const json values, ParseJsonObject(text, file.string()));
  Config config(file, text, values);
  if (!config.Has("model_type"))
    config.Refuse("model_type", ". Add it, as in \"model_type\": \"gpt2\".");
  const std::string type = config.OneOf("model_type", {"gpt2", "llama", "mistral", "qwen2"});
  v1::ModelConfig model = type == "gpt2" ? ReadGpt2(config) : ReadLlamaConfig(config, type);
  model.set_config_json(values.dump());
  config.OneOf("quantization_config", {nullptr});
  config.OneOf("auto_map", {nullptr});  // It names custom Python code.

  std::vector<std::string> dropout;
  for (const char* key : {"attn_pdrop", "embd_pdrop", "resid_pdrop"}) {
    if (type == "gpt2" && config.Real(key, 0.1) > 0) dropout.emplace_back(key);
  }
  if (config.Real("attention_dropout", 0) > 0) dropout.emplace_back("attention_dropout");
  if (!dropout.empty()) {
    notices.push_back(absl::StrCat("the model asks for dropout (", absl::StrJoin(dropout, ", "),
                                   "), and Lockstep trains without it"));
  }
  RETURN_IF_ERROR(config.status());
  return model;
}

}  // namespace lockstep
