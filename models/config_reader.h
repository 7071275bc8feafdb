// Typed reads of a config.json, and the families that use them.
#pragma once

#include <algorithm>
#include <string>
#include <vector>

#include "absl/strings/str_join.h"
#include "base/error.h"
#include "base/json.h"
#include "proto/job.pb.h"

namespace lockstep {

// It keeps the first error.
class Config {
 public:
  using json = nlohmann::json;

  Config(std::string file, std::string_view text, json values)
      : file_(std::move(file)), text_(text), values_(std::move(values)) {}

  bool Has(const std::string& key) const {
    return values_.contains(key) && !values_[key].is_null();
  }

  // transformers lets the common name of a size override GPT-2's own.
  std::string Either(const std::string& common, const std::string& own) const {
    return Has(common) ? common : own;
  }

  int32_t Size(const std::string& key, int32_t fallback, int32_t most) {
    if (!Has(key)) return fallback;
    const json& value = values_[key];
    if (value.is_number_integer() && value >= 1 && value <= most) return value;
    Refuse(key, ". Use a whole number from 1 to ", most, ".");
    return 1;
  }

  double Real(const std::string& key, double fallback) {
    if (!Has(key)) return fallback;
    if (values_[key].is_number() && values_[key] >= 0) return values_[key];
    Refuse(key, ". Use a number from 0.");
    return fallback;
  }

  const json& values() const { return values_; }

  // Runs `read` on the object under `key`.
  template <typename Read>
  void Within(const std::string& key, Read read) {
    if (!values_[key].is_object()) return Refuse(key, ". Use an object, or null.");
    Config inner(file_, text_, values_[key]);
    read(inner);
    status_.Update(inner.status());
  }

  // The setting's value, which must be one that we implement. The first is the default.
  json OneOf(const std::string& key, const std::vector<json>& implemented) {
    if (!Has(key)) return implemented.front();
    if (std::ranges::find(implemented, values_[key]) != implemented.end()) return values_[key];
    Refuse(
        key, ", which Lockstep does not implement. Use ",
        absl::StrJoin(implemented, " or ",
                      [](std::string* out, const json& one) { *out += one.dump().substr(0, 60); }),
        ".");
    return implemented.front();
  }

  template <typename... Parts>
  void Refuse(const std::string& key, const Parts&... parts) {
    const size_t at = text_.find('"' + key + '"');
    const std::string line =
        at == std::string_view::npos
            ? ""
            : absl::StrCat(":", std::ranges::count(text_.substr(0, at), '\n') + 1);
    status_.Update(BadInput(file_, line, ": ", key, " is ",
                            Has(key) ? values_[key].dump().substr(0, 60) : "missing", parts...));
  }

  const absl::Status& status() const { return status_; }

 private:
  std::string file_;
  std::string_view text_;
  const json values_;
  absl::Status status_;
};

v1::ModelConfig ReadLlamaConfig(Config& config, const std::string& model_type);

}  // namespace lockstep
