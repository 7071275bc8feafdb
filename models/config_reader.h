// Typed reads of a Hugging Face config.json, for the families.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/strings/str_cat.h"
#include "base/json.h"

namespace lockstep {

// A read that fails returns a harmless value, and the reader keeps the first error. So a family
// reads its keys one after another, with no error handling.
class ConfigReader {
 public:
  using json = nlohmann::json;

  // `text` is the file's contents, in which errors find their line. It must outlive the reader.
  ConfigReader(std::string file, std::string_view text, json values)
      : file_(std::move(file)), text_(text), values_(std::move(values)) {}

  const json& values() const { return values_; }

  // A key whose value is null counts as missing.
  bool Has(const std::string& key) const;

  // Whether the key is there with the value null. For some keys that turns a default off.
  bool IsNull(const std::string& key) const { return values_.contains(key) && !Has(key); }

  // Returns `preferred` if the config has that key, and else `other`.
  std::string Either(const std::string& preferred, const std::string& other) const;

  // Reads a whole number from 1 to `most`.
  int32_t Size(const std::string& key, int32_t fallback, int32_t most);

  // Reads a whole number from 0 to `most`.
  int32_t Count(const std::string& key, int32_t fallback, int32_t most);

  // Reads a number that is not negative.
  double Real(const std::string& key, double fallback);

  // Reads a number above 0. Without a fallback, the key must be there.
  double Positive(const std::string& key, std::optional<double> fallback = std::nullopt);

  // Reads a setting that must have one of the values that we implement. The first is the default.
  json OneOf(const std::string& key, const std::vector<json>& implemented);

  // Returns the object under `key`, or an empty one if the key is missing.
  json Object(const std::string& key);

  // Calls `read` with a reader of `object`, whose keys come from the same file.
  void Within(json object, absl::FunctionRef<void(ConfigReader&)> read);

  // Reads a dropout rate. Lockstep trains without dropout, so a rate above 0 earns a notice.
  void Dropout(const std::string& key, double fallback);
  const std::vector<std::string>& dropout_keys() const { return dropout_keys_; }

  // Fails with "FILE:LINE: KEY is VALUE", followed by `parts`, which give the cause and a remedy.
  template <typename... Parts>
  void Refuse(const std::string& key, const Parts&... parts) {
    Fail(key, absl::StrCat(parts...));
  }

  const absl::Status& status() const { return status_; }

 private:
  int32_t WholeNumber(const std::string& key, int32_t fallback, int32_t least, int32_t most);
  void Fail(const std::string& key, std::string_view explanation);

  std::string file_;
  std::string_view text_;
  const json values_;
  std::vector<std::string> dropout_keys_;
  absl::Status status_;
};

}  // namespace lockstep
