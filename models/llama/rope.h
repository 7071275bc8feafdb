// The settings of rotary positions in a config.json.
#pragma once

#include "models/config_reader.h"
#include "proto/job.pb.h"

namespace lockstep::llama {

// Sets the model's `rope_frequencies`. Requires its `head_width`.
void ReadRope(ConfigReader& config, v1::ModelConfig& model);

}  // namespace lockstep::llama
