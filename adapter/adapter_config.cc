#include "adapter/adapter_config.h"

#include <algorithm>
#include <cmath>

#include "absl/strings/match.h"
#include "adapter/module_filter.h"
#include "base/status_macros.h"
#include "checkpoint/adapter_weights.h"
#include "models/family.h"
#include "storage/file.h"

namespace lockstep {
namespace {

using nlohmann::json;

constexpr int64_t kMaxConfigBytes = 1 << 20;
constexpr int kPeftDefault = 8;  // Of both `r` and `lora_alpha`.

constexpr std::string_view kKeysThatAreRead[] = {
    "alpha_pattern",  "exclude_modules",     "init_lora_weights",
    "layers_pattern", "layers_to_transform", "lora_alpha",
    "lora_dropout",   "peft_type",           "r",
    "rank_pattern",   "target_modules",      "task_type",
    "use_rslora"};

// None of these changes what a loaded adapter computes. peft itself corrects `fan_in_fan_out`, and
// the last four matter only with a key that is refused.
constexpr std::string_view kKeysWithoutEffect[] = {
    "auto_mapping",   "base_model_name_or_path", "eva_config",
    "fan_in_fan_out", "inference_mode",          "peft_version",
    "revision",       "runtime_config",          "ensure_weight_tying",
    "loftq_config",   "megatron_core",           "qalora_group_size"};

// Each variant of LoRA that peft gains has a key that is off by default. So any other key must be
// off.
void RefuseVariants(ConfigReader& config) {
  if (!config.Has("peft_type")) config.Refuse("peft_type", ". Save the adapter again with peft.");
  if (config.values().value("peft_type", json("LORA")) != "LORA")
    config.Refuse("peft_type", ", and Lockstep implements only \"LORA\"", kMergeWithPeft);
  config.OneOf("task_type", {"CAUSAL_LM"});
  // With the other methods, loading the adapter also changes the model's weights or what is
  // trained.
  const json plain_starts = {nullptr, true, false, "gaussian", "eva", "orthogonal"};
  if (std::ranges::count(plain_starts, config.values().value("init_lora_weights", json())) == 0)
    config.Refuse("init_lora_weights", ", which Lockstep does not implement", kMergeWithPeft);
  for (const auto& [key, value] : config.values().items()) {
    const bool known =
        std::ranges::count(kKeysThatAreRead, key) + std::ranges::count(kKeysWithoutEffect, key) > 0;
    const bool off = value.empty() || value == false || (key == "bias" && value == "none");
    if (!known && !off) config.Refuse(key, ", which Lockstep does not implement", kMergeWithPeft);
  }
}

// Returns the blocks of `layers_to_transform`, or none if it does not limit them.
std::vector<int> ReadBlocks(ConfigReader& config) {
  const std::string key = "layers_to_transform";
  if (!config.Has(key)) return {};
  const json& value = config.values()[key];
  const json blocks = value.is_array() ? value : json::array({value});
  if (std::ranges::all_of(blocks, &json::is_number_integer)) return blocks;
  config.Refuse(key, ". Use a list of layer numbers.");
  return {};
}

// `layers_pattern` names the list that holds the blocks. peft adapts nothing if it names another.
void CheckLayersPattern(ConfigReader& config, const AdaptableLayer& first) {
  const json value = config.values().value("layers_pattern", json());
  if (value.is_string() ? value.get<std::string>().empty() : value.empty()) return;
  for (const json& pattern : value) {
    if (pattern.is_string() &&
        MatchingExpression(
            config, "layers_pattern",
            absl::StrCat("(.*\\.)?", pattern.get<std::string>(), "\\.\\d+\\..*"))(first.name))
      return;
  }
  config.Refuse("layers_pattern", ", but this model's layers have names such as ", first.name,
                ". Use the model that the adapter was trained on.");
}

std::vector<std::string> ReadTargets(ConfigReader& config, const v1::ModelConfig& model) {
  const std::string key = "target_modules";
  const json given = config.values().value(key, json());
  const bool all =
      given.is_string() && absl::EqualsIgnoreCase(given.get<std::string>(), kAllLinear);
  const ModuleFilter targeted = ReadModuleFilter(config, key);
  const ModuleFilter excluded = ReadModuleFilter(config, "exclude_modules");
  for (const std::string& name : OtherLayers(model)) {
    if (targeted(name) && !excluded(name))
      config.Refuse(key, ", which takes in ", name,
                    ". Lockstep adapts only the linear layers of blocks", kMergeWithPeft);
  }

  const std::vector<AdaptableLayer> layers = AdaptableLayers(model);
  const std::vector<int> blocks = ReadBlocks(config);
  if (!blocks.empty()) CheckLayersPattern(config, layers.front());
  std::vector<std::string> names;
  for (const auto& [name, block] : layers) {
    // In peft the blocks limit neither an expression nor a name that is given in full.
    const bool limited =
        !blocks.empty() && given.is_array() && std::ranges::count(given, json(name)) == 0;
    if (limited && std::ranges::count(blocks, block) == 0) continue;
    if ((all || targeted(name)) && !excluded(name)) names.push_back(name);
  }
  if (names.empty()) {
    config.Refuse(key, ", which leaves no linear layer of this model, such as ",
                  layers.front().name, ". Use the model that the adapter was trained on.");
  }
  return names;
}

// Returns the keys of the object under `key` in the order of the file, which a parsed object loses.
std::vector<std::string> KeysInOrder(std::string_view text, const std::string& key) {
  std::vector<std::string> keys;
  bool inside = false;
  std::ignore = json::parse(text, [&](int depth, json::parse_event_t event, json& parsed) {
    if (event == json::parse_event_t::key && depth == 1) inside = parsed == key;
    if (event == json::parse_event_t::key && depth == 2 && inside) keys.push_back(parsed);
    return true;
  });
  return keys;
}

// The keys of `rank_pattern` and `alpha_pattern` are expressions for the end of a layer's name, and
// the first that matches counts. Calls `apply` for each target with the key that counts for it.
void ApplyPatterns(
    ConfigReader& config, std::string_view text, const std::string& key, LoraPlan& plan,
    absl::FunctionRef<void(ConfigReader&, const std::string&, LoraPlan::Target&)> apply) {
  std::vector<std::pair<std::string, ModuleFilter>> patterns;
  for (const std::string& pattern : KeysInOrder(text, key))
    patterns.emplace_back(pattern,
                          MatchingExpression(config, key, absl::StrCat("(.*\\.)?(", pattern, ")")));
  config.Within(config.Object(key), [&](ConfigReader& values) {
    for (LoraPlan::Target& target : plan.targets) {
      const auto found =
          std::ranges::find_if(patterns, [&](const auto& one) { return one.second(target.name); });
      if (found != patterns.end()) apply(values, found->first, target);
    }
  });
}

// peft declares alpha a whole number.
json Number(double value) {
  return value == std::floor(value) && value < 0x1p31 ? json(static_cast<int>(value)) : json(value);
}

}  // namespace

absl::StatusOr<LoraPlan> ReadAdapterConfig(const std::filesystem::path& file,
                                           const v1::ModelConfig& model,
                                           std::vector<std::string>& notices) {
  ASSIGN_OR_RETURN(const std::string text, ReadFile(file, kMaxConfigBytes));
  ASSIGN_OR_RETURN(const json values, ParseJsonObject(text, file.string()));
  ConfigReader config(file, text, values);
  RefuseVariants(config);
  LoraPlan plan = {.rank = config.Size("r", kPeftDefault, kMostAdapterRank),
                   .alpha = config.Positive("lora_alpha", kPeftDefault),
                   .rank_stabilized = config.OneOf("use_rslora", {false, true})};
  for (const std::string& name : ReadTargets(config, model))
    plan.targets.push_back({name, plan.rank, plan.alpha});
  ApplyPatterns(config, text, "rank_pattern", plan,
                [](ConfigReader& ranks, const std::string& key, LoraPlan::Target& target) {
                  target.rank = ranks.Size(key, target.rank, kMostAdapterRank);
                });
  ApplyPatterns(config, text, "alpha_pattern", plan,
                [](ConfigReader& alphas, const std::string& key, LoraPlan::Target& target) {
                  target.alpha = alphas.Positive(key);
                });
  if (config.Real("lora_dropout", 0) > 0)
    notices.emplace_back(
        "the adapter asks for dropout (lora_dropout), and Lockstep trains without it");
  RETURN_IF_ERROR(config.status());
  return plan;
}

std::string AdapterConfigOf(const LoraPlan& plan, const v1::ModelConfig& model) {
  const bool conv1d =
      ArchitectureOf(model).blocks.front().attention.qkv.format == LinearConfig::kConv1D;
  json config = {{"peft_type", "LORA"},
                 {"task_type", "CAUSAL_LM"},
                 {"inference_mode", true},
                 {"r", plan.rank},
                 {"lora_alpha", Number(plan.alpha)},
                 {"lora_dropout", 0.0},
                 {"use_rslora", plan.rank_stabilized},
                 {"bias", "none"},
                 {"fan_in_fan_out", conv1d},
                 {"target_modules", ShortTargets(plan, model)},
                 {"rank_pattern", json::object()},
                 {"alpha_pattern", json::object()}};
  for (const LoraPlan::Target& target : plan.targets) {
    if (target.rank != plan.rank) config["rank_pattern"][target.name] = target.rank;
    if (target.alpha != plan.alpha) config["alpha_pattern"][target.name] = Number(target.alpha);
  }
  return config.dump();
}

}  // namespace lockstep
