// Llama's config and layers, for the families that are variations on it.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "models/architecture.h"
#include "models/config_reader.h"
#include "proto/job.pb.h"

namespace lockstep::llama {

// What sets a variation's config.json apart. The defaults are those of its class in transformers.
struct Variation {
  std::string class_prefix;  // Such as "Llama", of LlamaForCausalLM.
  int default_positions = 2048;
  int default_kv_heads = 0;    // 0 is one for each head.
  int default_head_width = 0;  // 0 is the width over the heads.
  bool tied_by_default = false;
  std::optional<int> default_padding_token;
  std::string activation_key = "hidden_act";
  std::vector<nlohmann::json> activations = {"silu", "swish"};  // The names of the one that it has.
};

// Reads all but the biases, the rotary positions and the windows, which each family has its own
// rules for.
v1::ModelConfig ReadConfig(ConfigReader& config, const Variation& variation);

inline constexpr double kDefaultTheta = 10000;

// RMS norms, rotary positions, grouped KV heads and a SwiGLU MLP.
Architecture Describe(const v1::ModelConfig& model);

}  // namespace lockstep::llama
