#include "models/model_config.h"

#include "absl/log/check.h"
#include "absl/strings/str_join.h"
#include "base/status_macros.h"
#include "models/config_reader.h"
#include "models/family.h"
#include "storage/file.h"

namespace lockstep {
namespace {

constexpr int64_t kMaxConfigBytes = 1 << 20;

const Family& ReadFamily(ConfigReader& config) {
  if (!config.Has("model_type"))
    config.Refuse("model_type", ". Add it, as in \"model_type\": \"gpt2\".");
  if (config.Has("text_config") && config.Has("vision_config")) {
    config.Refuse("model_type",
                  ", a multimodal model, and Lockstep loads only a language model on its own. Save "
                  "that part with transformers, as in AutoModel.from_pretrained(FOLDER)"
                  ".language_model.save_pretrained(NEW), and copy the tokenizer's files there.");
  }
  std::vector<nlohmann::json> types;
  for (const Family& family : Families()) types.emplace_back(family.model_type);
  return *FindFamily(config.OneOf("model_type", types).get<std::string>());
}

}  // namespace

absl::StatusOr<v1::ModelConfig> ReadModelConfig(const std::filesystem::path& file,
                                                std::vector<std::string>& notices) {
  ASSIGN_OR_RETURN(const std::string text, ReadFile(file, kMaxConfigBytes));
  ASSIGN_OR_RETURN(const nlohmann::json values, ParseJsonObject(text, file.string()));
  ConfigReader config(file, text, values);
  const Family& family = ReadFamily(config);
  v1::ModelConfig model = family.read_config(config);
  model.set_family(family.legacy_enum);
  if (family.legacy_enum == v1::ModelConfig::FAMILY_UNSPECIFIED)
    model.set_family_name(family.model_type);
  CHECK(FamilyOf(model)->describe == family.describe)
      << family.model_type << " has layers of its own, so it must not set `legacy_enum`";
  model.set_config_json(values.dump());

  config.OneOf("quantization_config", {nullptr});
  config.OneOf("auto_map", {nullptr});  // It names custom Python code.
  config.OneOf("is_causal", {true});
  config.OneOf("per_layer_config", {nullptr, nlohmann::json::object()});
  config.Dropout("attention_dropout", 0);
  if (!config.dropout_keys().empty()) {
    notices.push_back(absl::StrCat("the model asks for dropout (",
                                   absl::StrJoin(config.dropout_keys(), ", "),
                                   "), and Lockstep trains without it"));
  }
  RETURN_IF_ERROR(config.status());
  return model;
}

}  // namespace lockstep
