// The two ways in which adapter_config.json picks a model's modules: by names, and by regular
// expressions.
#pragma once

#include <functional>
#include <string>

#include "models/config_reader.h"

namespace lockstep {

using ModuleFilter = std::function<bool(const std::string& module)>;

// Returns whether the whole of a module's name matches `expression`, which is in Python's syntax
// and comes from `key`. One that cannot be followed is refused there, and matches nothing.
ModuleFilter MatchingExpression(ConfigReader& config, const std::string& key,
                                const std::string& expression);

// Reads a key such as `target_modules`: a list of names as in IsNamedBy, or one expression. A
// missing key matches nothing.
ModuleFilter ReadModuleFilter(ConfigReader& config, const std::string& key);

}  // namespace lockstep
