// SmolLM3: a Llama in which some layers have no rotary positions, and may have a sliding window.
#include <algorithm>

#include "models/family.h"
#include "models/llama/layer_attention.h"
#include "models/llama/llama.h"
#include "models/llama/rope.h"

namespace lockstep::smollm3 {
namespace {

using nlohmann::json;

// These are the indexes into the model's `ropes`.
enum RopeKind : uint8_t { kNone = 0, kRotary = 1 };

// In spite of its name, `no_rope_layers` has a 1 for each layer that does rotate.
std::vector<int> ReadRopeKinds(ConfigReader& config, int layers) {
  std::vector<int> kinds(layers, kRotary);
  if (!config.Has("no_rope_layers")) {
    const int interval = config.Size("no_rope_layer_interval", 4, 1 << 20);
    for (int layer = interval - 1; layer < layers; layer += interval) kinds[layer] = kNone;
    return kinds;
  }
  const json& listed = config.values()["no_rope_layers"];
  const auto is_flag = [](const json& one) { return one == 0 || one == 1; };
  if (!listed.is_array() || std::ssize(listed) < layers || !std::ranges::all_of(listed, is_flag)) {
    config.Refuse("no_rope_layers", ". Use a list with a 0 or a 1 for each of the ", layers,
                  " layers.");
    return kinds;
  }
  for (int layer = 0; layer < layers; ++layer) kinds[layer] = listed[layer] == 1 ? kRotary : kNone;
  return kinds;
}

v1::ModelConfig ReadConfig(ConfigReader& config) {
  v1::ModelConfig model = llama::ReadConfig(config, {.class_prefix = "SmolLM3",
                                                     .default_positions = 32768,
                                                     .default_kv_heads = 4,
                                                     .tied_by_default = true,
                                                     .default_padding_token = 128004});
  model.set_qkv_bias(config.OneOf("attention_bias", {false, true}));
  model.set_out_bias(model.qkv_bias());
  model.set_mlp_bias(config.OneOf("mlp_bias", {false, true}));

  const v1::ModelConfig::Rope rope = llama::ReadRope(config, /*default_theta=*/2'000'000, model);
  const std::vector<int> kinds = ReadRopeKinds(config, model.layers());
  const int window = llama::ReadWindow(config, 0);
  const bool uses_window = config.OneOf("use_sliding_window", {false, true});
  const auto slides = [&](int layer) { return uses_window && window > 0 && kinds[layer] == kNone; };
  llama::StoreAttention({v1::ModelConfig::Rope(), rope},
                        llama::ReadLayerWindows(config, model.layers(), window, slides), model,
                        kinds);
  return model;
}

}  // namespace

Family Definition() {
  return {.model_type = "smollm3",
          .transformers_class = "SmolLM3ForCausalLM",
          .read_config = ReadConfig,
          .describe = llama::Describe};
}

}  // namespace lockstep::smollm3
