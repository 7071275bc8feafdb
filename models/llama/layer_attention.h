// Which rotary positions and which sliding window each layer has.
#pragma once

#include <vector>

#include "absl/functional/function_ref.h"
#include "models/architecture.h"
#include "models/config_reader.h"
#include "proto/job.pb.h"

namespace lockstep::llama {

// Reads `sliding_window`. A null turns the window off, and only a missing key gets the default.
int ReadWindow(ConfigReader& config, int default_window);

// Returns each layer's window: `window` if `layer_types` says that it slides, and else 0. Without
// that key, `slides` says.
std::vector<int> ReadLayerWindows(ConfigReader& config, int layers, int window,
                                  absl::FunctionRef<bool(int layer)> slides);

// Qwen's rule: with `use_sliding_window`, the layers from `max_window_layers` on slide.
std::vector<int> ReadQwenWindows(ConfigReader& config, int layers);

// Stores each layer's window and rotary positions. Without `rope_of`, all layers have the first of
// `ropes`. What `rope_frequencies` can say alone is stored there, as the first releases did.
void StoreAttention(const std::vector<v1::ModelConfig::Rope>& ropes,
                    const std::vector<int>& windows, v1::ModelConfig& model,
                    const std::vector<int>& rope_of = {});

// Sets the window and the rotary positions of one layer from the stored model.
void DescribeAttention(const v1::ModelConfig& model, int layer, AttentionConfig& attention);

}  // namespace lockstep::llama
