#include "models/llama/layer_attention.h"

#include <algorithm>

namespace lockstep::llama {
namespace {

using nlohmann::json;

// Returns nothing unless `layer_types` is a good list.
std::vector<bool> ReadLayerTypes(ConfigReader& config, int layers) {
  if (!config.Has("layer_types")) return {};
  const json& types = config.values()["layer_types"];
  if (!types.is_array() || std::ssize(types) != layers) {
    config.Refuse("layer_types", ". Use a list with one type for each of the ", layers, " layers.");
    return {};
  }
  std::vector<bool> slides;
  for (const json& type : types) {
    slides.push_back(type == "sliding_attention");
    if (slides.back() || type == "full_attention") continue;
    config.Refuse("layer_types", ", and Lockstep does not implement ", type.dump().substr(0, 60),
                  ". Use \"full_attention\" or \"sliding_attention\".");
  }
  return slides;
}

// A Mistral whose `layer_types` are all full attention is stored with its `sliding_window` too.
int64_t WindowOfEveryLayer(const v1::ModelConfig& model) {
  if (model.sliding_window() == 0) return 0;
  const json config = json::parse(model.config_json(), nullptr, /*allow_exceptions=*/false);
  const bool all_full = config.contains("layer_types") && config["layer_types"].is_array();
  return all_full ? 0 : model.sliding_window();
}

}  // namespace

int ReadWindow(ConfigReader& config, int default_window) {
  return config.IsNull("sliding_window") ? 0
                                         : config.Size("sliding_window", default_window, 1 << 24);
}

std::vector<int> ReadLayerWindows(ConfigReader& config, int layers, int window,
                                  absl::FunctionRef<bool(int layer)> slides) {
  const std::vector<bool> listed = ReadLayerTypes(config, layers);
  std::vector<int> windows(layers);
  for (int layer = 0; layer < layers; ++layer) {
    if (!(listed.empty() ? slides(layer) : listed[layer])) continue;
    windows[layer] = window;
    if (window > 0) continue;
    config.Refuse("sliding_window", ", but layer ", layer,
                  " has sliding attention. Give the number of tokens in its window.");
  }
  return windows;
}

std::vector<int> ReadQwenWindows(ConfigReader& config, int layers) {
  if (!config.OneOf("use_sliding_window", {false, true}).get<bool>()) {
    if (std::ranges::count(ReadLayerTypes(config, layers), true) > 0) {
      config.Refuse(
          "use_sliding_window",
          ", but layer_types has sliding attention. Set it to true, or remove layer_types.");
    }
    return std::vector<int>(layers);
  }
  const int window = ReadWindow(config, 4096);
  const int first = config.Count("max_window_layers", 28, 1 << 20);
  return ReadLayerWindows(config, layers, window,
                          [&](int layer) { return window > 0 && layer >= first; });
}

void StoreAttention(const std::vector<v1::ModelConfig::Rope>& ropes,
                    const std::vector<int>& windows, v1::ModelConfig& model,
                    const std::vector<int>& rope_of) {
  if (ropes.size() == 1 && ropes[0].attention_factor() == 0 && std::ranges::max(windows) == 0) {
    *model.mutable_rope_frequencies() = ropes[0].frequencies();
    return;
  }
  model.mutable_ropes()->Assign(ropes.begin(), ropes.end());
  for (int layer = 0; layer < model.layers(); ++layer) {
    v1::ModelConfig::Layer& stored = *model.add_layer_attention();
    stored.set_window(windows[layer]);
    stored.set_rope(rope_of.empty() ? 0 : rope_of[layer]);
  }
}

void DescribeAttention(const v1::ModelConfig& model, int layer, AttentionConfig& attention) {
  if (model.layer_attention().empty()) {
    const auto& frequencies = model.rope_frequencies();
    attention.rope_frequencies.assign(frequencies.begin(), frequencies.end());
    attention.window = WindowOfEveryLayer(model);
    return;
  }
  const v1::ModelConfig::Rope& rope = model.ropes(model.layer_attention(layer).rope());
  attention.rope_frequencies.assign(rope.frequencies().begin(), rope.frequencies().end());
  if (rope.attention_factor() > 0) attention.rope_factor = rope.attention_factor();
  attention.window = model.layer_attention(layer).window();
}

}  // namespace lockstep::llama
