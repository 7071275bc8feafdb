// The registry of model families. docs/adding-a-family.md says how to add one.
#pragma once

#include <span>
#include <string_view>

#include "models/architecture.h"
#include "proto/job.pb.h"

namespace lockstep {

class ConfigReader;

struct Family {
  std::string_view model_type;          // As in config.json.
  std::string_view transformers_class;  // What `export` writes under "architectures".

  // Reads config.json, and refuses any setting that the family's layers do not implement. The
  // result is stored with the run.
  v1::ModelConfig (*read_config)(ConfigReader& config);

  // Lists the model's layers. Every process calls this on the stored config, in every later
  // release too, so its result must not change for a config that has been released.
  Architecture (*describe)(const v1::ModelConfig& model);

  // A new family leaves this out. The four that were released before the registry store this value
  // in place of a `family_name`, and so all get the `describe` of gpt2 or llama.
  v1::ModelConfig::Family legacy_enum = v1::ModelConfig::FAMILY_UNSPECIFIED;
};

std::span<const Family> Families();

// Returns null if no family has this `model_type`.
const Family* FindFamily(std::string_view model_type);

// Returns null if the config was stored by a release that has a family which this one lacks.
const Family* FamilyOf(const v1::ModelConfig& model);

// Requires that FamilyOf(model) is not null.
Architecture ArchitectureOf(const v1::ModelConfig& model);

}  // namespace lockstep
