// The settings of rotary positions in a config.json.
#pragma once

#include "models/config_reader.h"
#include "proto/job.pb.h"

namespace lockstep::llama {

// Both functions require the model's `head_width` and `positions`. YaRN raises `positions` to the
// context that it stretches to.

// Reads the one set of settings of a model whose layers all rotate alike.
v1::ModelConfig::Rope ReadRope(ConfigReader& config, double default_theta, v1::ModelConfig& model);

// Reads an object such as `rope_parameters`. `theta` serves if it has no rope_theta.
v1::ModelConfig::Rope ReadRopeSettings(ConfigReader& settings, double theta,
                                       v1::ModelConfig& model);

}  // namespace lockstep::llama
