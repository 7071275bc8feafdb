#include "models/config_reader.h"

#include <algorithm>

#include "absl/strings/str_join.h"
#include "base/error.h"

namespace lockstep {
namespace {

// A value as a message quotes it.
std::string Shown(const nlohmann::json& value) { return value.dump().substr(0, 60); }

}  // namespace

bool ConfigReader::Has(const std::string& key) const {
  return values_.contains(key) && !values_[key].is_null();
}

std::string ConfigReader::Either(const std::string& preferred, const std::string& other) const {
  return Has(preferred) ? preferred : other;
}

int32_t ConfigReader::Size(const std::string& key, int32_t fallback, int32_t most) {
  if (!Has(key)) return fallback;
  const json& value = values_[key];
  if (value.is_number_integer() && value >= 1 && value <= most) return value;
  Refuse(key, ". Use a whole number from 1 to ", most, ".");
  return 1;
}

double ConfigReader::Real(const std::string& key, double fallback) {
  if (!Has(key)) return fallback;
  if (values_[key].is_number() && values_[key] >= 0) return values_[key];
  Refuse(key, ". Use a number from 0.");
  return fallback;
}

nlohmann::json ConfigReader::OneOf(const std::string& key, const std::vector<json>& implemented) {
  if (!Has(key)) return implemented.front();
  if (std::ranges::find(implemented, values_[key]) != implemented.end()) return values_[key];
  const auto show = [](std::string* out, const json& one) { *out += Shown(one); };
  Refuse(key, ", which Lockstep does not implement. Use ", absl::StrJoin(implemented, " or ", show),
         ".");
  return implemented.front();
}

void ConfigReader::Within(const std::string& key, absl::FunctionRef<void(ConfigReader&)> read) {
  if (!values_[key].is_object()) return Refuse(key, ". Use an object, or null.");
  ConfigReader inner(file_, text_, values_[key]);
  read(inner);
  status_.Update(inner.status());
}

void ConfigReader::Dropout(const std::string& key, double fallback) {
  if (Real(key, fallback) > 0) dropout_keys_.push_back(key);
}

void ConfigReader::Fail(const std::string& key, std::string_view explanation) {
  std::string place = file_;
  if (const size_t at = text_.find('"' + key + '"'); at != std::string_view::npos)
    absl::StrAppend(&place, ":", std::ranges::count(text_.substr(0, at), '\n') + 1);
  status_.Update(
      BadInput(place, ": ", key, " is ", Has(key) ? Shown(values_[key]) : "missing", explanation));
}

}  // namespace lockstep
