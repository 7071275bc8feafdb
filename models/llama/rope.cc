#include "models/llama/rope.h"

#include <algorithm>
#include <cmath>
#include <numbers>
#include <optional>

namespace lockstep::llama {
namespace {

struct Rope {
  double theta = 10000;
  std::string type = "default";
  double factor = 1, low = 1, high = 4, original_positions = 0;

  // Llama 3 divides by `factor` the frequencies that turn fewer than `low` times in its original
  // context, keeps those that turn more than `high` times, and interpolates between the two.
  double Frequency(int pair, int head_width) const {
    const double plain = std::pow(theta, -2.0 * pair / head_width);
    if (type != "llama3") return type == "linear" ? plain / factor : plain;
    const double turns = original_positions * plain / (2 * std::numbers::pi);
    return std::lerp(plain / factor, plain, std::clamp((turns - low) / (high - low), 0.0, 1.0));
  }
};

double Positive(ConfigReader& config, const std::string& key, std::optional<double> fallback) {
  const double value = config.Real(key, fallback.value_or(0));
  if (value <= 0) config.Refuse(key, ". Give a number above 0.");
  return value > 0 ? value : 1;
}

void ReadRopeSettings(ConfigReader& config, Rope& rope) {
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

}  // namespace

// transformers 5 puts it all in `rope_parameters`, and lets the older `rope_scaling` override that.
void ReadRope(ConfigReader& config, v1::ModelConfig& model) {
  Rope rope = {.theta = Positive(config, "rope_theta", 10000)};
  if (config.Has("rope_scaling") && config.Has("rope_parameters") &&
      config.values()["rope_scaling"] != config.values()["rope_parameters"])
    config.Refuse("rope_scaling", ", and rope_parameters differs from it. Keep one of the two.");
  if (const std::string key = config.Either("rope_scaling", "rope_parameters"); config.Has(key))
    config.Within(key, [&](ConfigReader& inner) { ReadRopeSettings(inner, rope); });
  config.OneOf("partial_rotary_factor", {1});
  config.OneOf("rope_interleaved", {false});
  for (int pair = 0; pair < model.head_width() / 2; ++pair)
    model.add_rope_frequencies(rope.Frequency(pair, model.head_width()));
}

}  // namespace lockstep::llama
