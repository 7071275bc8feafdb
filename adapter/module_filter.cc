#include "adapter/module_filter.h"

#include <algorithm>
#include <regex>

#include "absl/strings/match.h"
#include "adapter/targets.h"

namespace lockstep {
namespace {

// std::regex compiles by recursion, so a longer expression could overflow the stack.
constexpr size_t kLongestExpression = 4096;

bool MatchesNothing(const std::string&) { return false; }

}  // namespace

ModuleFilter MatchingExpression(ConfigReader& config, const std::string& key,
                                const std::string& expression) {
  // ECMAScript takes these for other things than Python does. What else it lacks is an error.
  const auto is_used = [&](const char* syntax) { return absl::StrContains(expression, syntax); };
  const bool differs =
      std::ranges::any_of(std::array{"\\A", "\\Z", "[[:", "*+", "++", "?+"}, is_used);
  std::string cause = differs ? "it has syntax that only Python knows" : "it is too long";
  if (!differs && expression.size() <= kLongestExpression) {
    try {
      return [compiled = std::regex(expression)](const std::string& module) {
        return std::regex_match(module, compiled);
      };
    } catch (const std::regex_error& error) {
      cause = error.what();
    }
  }
  config.Refuse(key, ", a regular expression that Lockstep cannot follow: ", cause,
                ". Write it in ECMAScript's syntax, or name each layer.");
  return MatchesNothing;
}

ModuleFilter ReadModuleFilter(ConfigReader& config, const std::string& key) {
  if (!config.Has(key)) return MatchesNothing;
  const nlohmann::json& value = config.values()[key];
  if (value.is_string()) return MatchingExpression(config, key, value);
  if (!value.is_array() || !std::ranges::all_of(value, &nlohmann::json::is_string)) {
    config.Refuse(key, ". Use a list of names, or one regular expression.");
    return MatchesNothing;
  }
  return [names = value.get<std::vector<std::string>>()](const std::string& module) {
    return std::ranges::any_of(names,
                               [&](const std::string& name) { return IsNamedBy(module, name); });
  };
}

}  // namespace lockstep
