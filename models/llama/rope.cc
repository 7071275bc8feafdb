#include "models/llama/rope.h"

#include <algorithm>
#include <cmath>
#include <numbers>

namespace lockstep::llama {
namespace {

using Rope = v1::ModelConfig::Rope;

constexpr char kOriginalPositions[] = "original_max_position_embeddings";
constexpr double kTurn = 2 * std::numbers::pi;

void RefuseOtherKeys(ConfigReader& settings, const std::string& type) {
  std::vector<std::string> known = {"rope_theta", "rope_type", "type", "partial_rotary_factor"};
  if (type != "default") known.emplace_back("factor");
  if (type == "llama3")
    known.insert(known.end(), {kOriginalPositions, "low_freq_factor", "high_freq_factor"});
  if (type == "yarn") {
    known.insert(known.end(), {kOriginalPositions, "attention_factor", "beta_fast", "beta_slow",
                               "mscale", "mscale_all_dim", "truncate"});
  }
  for (const auto& [key, value] : settings.values().items()) {
    if (std::ranges::find(known, key) == known.end())
      settings.Refuse(key, ", which Lockstep does not implement for ", type,
                      " rotary positions. Remove it.");
  }
}

// Llama 3 divides by `factor` the frequencies that turn fewer than `low` times in its original
// context, keeps those that turn more than `high` times, and interpolates between the two.
void StretchAsLlama3(ConfigReader& settings, const v1::ModelConfig& model, Rope& rope) {
  const double factor = settings.Positive("factor");
  const double low = settings.Positive("low_freq_factor");
  const double high = settings.Positive("high_freq_factor");
  const double original_positions = settings.Positive(kOriginalPositions, model.positions());
  if (high <= low) return settings.Refuse("high_freq_factor", ". Use more than low_freq_factor.");
  for (double& frequency : *rope.mutable_frequencies()) {
    const double turns = original_positions * frequency / kTurn;
    frequency = std::lerp(frequency / factor, frequency,
                          std::clamp((turns - low) / (high - low), 0.0, 1.0));
  }
}

double YarnAttentionFactor(ConfigReader& settings, double factor) {
  const auto growth = [&](double rate) { return 1 + 0.1 * rate * std::log(std::max(factor, 1.0)); };
  const double above = settings.Real("mscale", 0), below = settings.Real("mscale_all_dim", 0);
  return settings.Positive("attention_factor",
                           above > 0 && below > 0 ? growth(above) / growth(below) : growth(1));
}

// YaRN does as Llama 3, with the bounds `beta_slow` and `beta_fast`, but interpolates by the number
// of the pair and not by its turns. It also sharpens the attention.
void StretchAsYarn(ConfigReader& settings, double theta, v1::ModelConfig& model, Rope& rope) {
  const double original_positions = settings.Positive(kOriginalPositions, model.positions());
  const double factor = settings.IsNull("factor") ? model.positions() / original_positions
                                                  : settings.Positive("factor");
  if (theta <= 1) return settings.Refuse("rope_theta", ". YaRN needs more than 1.");
  const auto pair_that_turns = [&](const std::string& key, double fallback) {
    const double given = settings.Real(key, 0);  // transformers takes 0 for missing.
    const double turns = given > 0 ? given : fallback;
    return model.head_width() * std::log(original_positions / (turns * kTurn)) /
           (2 * std::log(theta));
  };
  double first = pair_that_turns("beta_fast", 32), last = pair_that_turns("beta_slow", 1);
  if (!settings.IsNull("truncate") && settings.OneOf("truncate", {true, false}).get<bool>()) {
    first = std::floor(first);
    last = std::ceil(last);
  }
  first = std::max(first, 0.0);
  last = std::min(last, model.head_width() - 1.0);
  const double span = last != first ? last - first : 0.001;
  for (int pair = 0; pair < rope.frequencies_size(); ++pair) {
    const double plain = rope.frequencies(pair);
    rope.set_frequencies(
        pair, std::lerp(plain, plain / factor, std::clamp((pair - first) / span, 0.0, 1.0)));
  }
  rope.set_attention_factor(YarnAttentionFactor(settings, factor));
  // Qwen's instructions for a long context add YaRN, and leave max_position_embeddings as it was.
  const double stretched = std::min(factor * original_positions, 0x1p24);
  model.set_positions(std::max(model.positions(), static_cast<int32_t>(stretched)));
}

}  // namespace

Rope ReadRopeSettings(ConfigReader& settings, double theta, v1::ModelConfig& model) {
  theta = settings.Positive("rope_theta", theta);
  const std::string type =
      settings.OneOf(settings.Either("rope_type", "type"), {"default", "llama3", "linear", "yarn"});
  settings.OneOf("partial_rotary_factor", {1});
  Rope rope;
  const double divisor = type == "linear" ? settings.Positive("factor") : 1;
  for (int pair = 0; pair < model.head_width() / 2; ++pair)
    rope.add_frequencies(std::pow(theta, -2.0 * pair / model.head_width()) / divisor);
  if (type == "llama3") StretchAsLlama3(settings, model, rope);
  if (type == "yarn") StretchAsYarn(settings, theta, model, rope);
  RefuseOtherKeys(settings, type);
  return rope;
}

// transformers 5 puts it all in `rope_parameters`, and lets the older `rope_scaling` override that.
Rope ReadRope(ConfigReader& config, double default_theta, v1::ModelConfig& model) {
  using nlohmann::json;
  const double theta = config.Positive("rope_theta", default_theta);
  if (config.Has("rope_scaling") && config.Has("rope_parameters") &&
      config.values()["rope_scaling"] != config.values()["rope_parameters"])
    config.Refuse("rope_scaling", ", and rope_parameters differs from it. Keep one of the two.");
  json settings = config.Object(config.Either("rope_scaling", "rope_parameters"));
  // In transformers the outer key overrides the inner.
  const json type = settings.value("rope_type", settings.value("type", json()));
  if (config.Has(kOriginalPositions) && (type == "yarn" || type == "llama3"))
    settings[kOriginalPositions] = config.values()[kOriginalPositions];
  Rope rope;
  config.Within(settings,
                [&](ConfigReader& inner) { rope = ReadRopeSettings(inner, theta, model); });
  return rope;
}

}  // namespace lockstep::llama
