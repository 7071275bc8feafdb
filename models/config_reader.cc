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
  return WholeNumber(key, fallback, 1, most);
}

int32_t ConfigReader::Count(const std::string& key, int32_t fallback, int32_t most) {
  return WholeNumber(key, fallback, 0, most);
}

int32_t ConfigReader::WholeNumber(const std::string& key, int32_t fallback, int32_t least,
                                  int32_t most) {
  if (!Has(key)) return fallback;
  const json& value = values_[key];
  if (value.is_number_integer() && value >= least && value <= most) return value;
  Refuse(key, ". Use a whole number from ", least, " to ", most, ".");
  return 1;
}

double ConfigReader::Real(const std::string& key, double fallback) {
  if (!Has(key)) return fallback;
  if (values_[key].is_number() && values_[key] >= 0) return values_[key];
  Refuse(key, ". Use a number from 0.");
  return fallback;
}

double ConfigReader::Positive(const std::string& key, std::optional<double> fallback) {
  const double value = Real(key, fallback.value_or(0));
  if (value <= 0) Refuse(key, ". Give a number above 0.");
  return value > 0 ? value : 1;
}

nlohmann::json ConfigReader::OneOf(const std::string& key, const std::vector<json>& implemented) {
  if (!Has(key)) return implemented.front();
  if (std::ranges::find(implemented, values_[key]) != implemented.end()) return values_[key];
  const auto show = [](std::string* out, const json& one) { *out += Shown(one); };
  Refuse(key, ", which Lockstep does not implement. Use ", absl::StrJoin(implemented, " or ", show),
         ".");
  return implemented.front();
}

nlohmann::json ConfigReader::Object(const std::string& key) {
  if (Has(key) && values_[key].is_object()) return values_[key];
  if (Has(key)) Refuse(key, ". Use an object, or null.");
  return json::object();
}

void ConfigReader::Within(json object, absl::FunctionRef<void(ConfigReader&)> read) {
  ConfigReader inner(file_, text_, std::move(object));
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
