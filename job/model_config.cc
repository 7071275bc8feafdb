#include "job/model_config.h"

#include <algorithm>

#include "absl/strings/str_join.h"
#include "base/exit_code.h"
#include "base/file.h"
#include "base/status_macros.h"
#include "job/json.h"

namespace lockstep {
namespace {

using nlohmann::json;

constexpr int64_t kMaxConfigBytes = 1 << 20;

// Typed reads of a config that keep the first error.
class Config {
 public:
  Config(std::string file, std::string_view text, json values)
      : file_(std::move(file)), text_(text), values_(std::move(values)) {}

  bool Has(const std::string& key) const {
    return values_.contains(key) && !values_[key].is_null();
  }

  // transformers lets the common name of a size override GPT-2's own.
  std::string Either(const std::string& common, const std::string& own) const {
    return Has(common) ? common : own;
  }

  int32_t Size(const std::string& key, int32_t fallback, int32_t most) {
    if (!Has(key)) return fallback;
    const json& value = values_[key];
    if (value.is_number_integer() && value >= 1 && value <= most) return value;
    Refuse(key, ". Use a whole number from 1 to ", most, ".");
    return 1;
  }

  double Real(const std::string& key, double fallback) {
    if (!Has(key)) return fallback;
    if (values_[key].is_number() && values_[key] >= 0) return values_[key];
    Refuse(key, ". Use a number from 0.");
    return fallback;
  }

  // The setting's value, which must be one that we implement. The first is the default.
  json OneOf(const std::string& key, const std::vector<json>& implemented) {
    if (!Has(key)) return implemented.front();
    if (std::ranges::find(implemented, values_[key]) != implemented.end()) return values_[key];
    Refuse(key, ", which Lockstep does not implement. Use ",
           absl::StrJoin(implemented, " or ",
                         [](std::string* out, const json& one) { *out += one.dump(); }),
           ".");
    return implemented.front();
  }

  template <typename... Parts>
  void Refuse(const std::string& key, const Parts&... parts) {
    const size_t at = text_.find('"' + key + '"');
    const std::string line =
        at == std::string_view::npos
            ? ""
            : absl::StrCat(":", std::ranges::count(text_.substr(0, at), '\n') + 1);
    status_.Update(BadInput(file_, line, ": ", key, " is ",
                            Has(key) ? values_[key].dump().substr(0, 60) : "missing", parts...));
  }

  const absl::Status& status() const { return status_; }

 private:
  std::string file_;
  std::string_view text_;
  const json values_;
  absl::Status status_;
};

v1::ModelConfig ReadGpt2(Config& config) {
  v1::ModelConfig model;
  model.set_family(v1::ModelConfig::FAMILY_GPT2);
  const std::string heads = config.Either("num_attention_heads", "n_head");
  model.set_layers(config.Size(config.Either("num_hidden_layers", "n_layer"), 12, 1 << 10));
  model.set_width(config.Size(config.Either("hidden_size", "n_embd"), 768, 1 << 16));
  model.set_heads(config.Size(heads, 12, 1 << 10));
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
  // Other families' settings, a tokenizer, and `auto_map`, which names custom Python code.
  for (const char* key : {"rope_scaling", "rope_parameters", "rope_theta", "sliding_window",
                          "quantization_config", "tokenizer_class", "auto_map"}) {
    config.OneOf(key, {nullptr});
  }
  return model;
}

}  // namespace

absl::StatusOr<v1::ModelConfig> ReadModelConfig(const std::filesystem::path& file,
                                                std::vector<std::string>& notices) {
  ASSIGN_OR_RETURN(const std::string text, ReadFile(file, kMaxConfigBytes));
  ASSIGN_OR_RETURN(const json values, ParseJsonObject(text, file.string()));
  Config config(file, text, values);
  if (!config.Has("model_type")) config.Refuse("model_type", ". Add \"model_type\": \"gpt2\".");
  config.OneOf("model_type", {"gpt2"});
  v1::ModelConfig model = ReadGpt2(config);
  model.set_config_json(values.dump());

  // transformers takes any key, so a misspelt size would silently get the default.
  for (const auto& [key, value] : values.items()) {
    constexpr std::string_view kKnown[] = {"n_layer",     "n_embd", "n_head",   "n_inner",
                                           "n_positions", "n_ctx",  "n_special"};
    if (key.starts_with("n_") && std::ranges::find(kKnown, key) == std::end(kKnown)) {
      config.Refuse(key, ", but GPT-2 has no such size. Use one of ", absl::StrJoin(kKnown, ", "),
                    ".");
    }
  }

  std::vector<std::string> dropout;
  for (const char* key : {"attn_pdrop", "embd_pdrop", "resid_pdrop"}) {
    if (config.Real(key, 0.1) > 0) dropout.emplace_back(key);
  }
  if (!dropout.empty()) {
    notices.push_back(absl::StrCat("the model asks for dropout (", absl::StrJoin(dropout, ", "),
                                   "), and Lockstep trains without it"));
  }
  RETURN_IF_ERROR(config.status());
  return model;
}

}  // namespace lockstep
