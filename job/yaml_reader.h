// Reads YAML into a protobuf message, whose fields are the schema, and remembers where each value
// came from.
#pragma once

#include <map>
#include <string>
#include <string_view>

#include "absl/status/status.h"
#include "base/error.h"
#include "google/protobuf/message.h"

namespace lockstep {

// The place where each key was last set, such as "job.yaml:12" or "--set".
class Places {
 public:
  explicit Places(std::string file = "") : file_(std::move(file)) {}

  void Set(const std::string& key, std::string place) { places_[key] = std::move(place); }

  // The keys and sections that were set, each with its place.
  const std::map<std::string, std::string, std::less<>>& all() const { return places_; }

  // For a key that was not set, returns the place of the section around it, or else the file.
  std::string Of(std::string_view key) const;

  // Returns bad input whose message is, say, "job.yaml:12: parallel.tensor " and then the parts.
  template <typename... Parts>
  absl::Status Refuse(std::string_view key, const Parts&... parts) const {
    return BadInput(Of(key), ": ", key, " ", parts...);
  }

 private:
  std::string file_;
  std::map<std::string, std::string, std::less<>> places_;
};

// Sets the keys that `text` has, and leaves the others. A list replaces the one before, and a
// single value stands for a list of one. Keys and enum values may be in any letter case.
absl::Status MergeYaml(const std::string& text, const std::string& file,
                       google::protobuf::Message& message, Places& places);

// Sets the one key of a "key.path=value" from --set.
absl::Status MergeOverride(std::string_view assignment, google::protobuf::Message& message,
                           Places& places);

}  // namespace lockstep
