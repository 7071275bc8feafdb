// The flags and arguments of a program.
#pragma once

#include <map>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/time.h"

namespace lockstep {

struct Flag {
  const char* name;        // Without the dashes.
  std::string_view value;  // What help calls its value. Empty for a switch.
  std::string_view help;
  bool required = false;
  const char* variable = nullptr;  // Of the environment, which stands in for the flag.
};

struct Usage {
  std::string_view command;  // Such as "lockstep train".
  std::string_view summary;
  std::vector<std::string_view>
      arguments;  // All required. The last may end in "...", and is then repeated.
  std::vector<Flag> flags;

  std::string Help() const;
};

class CommandLine {
 public:
  // `words` starts with the command's name. On --help, prints the help and exits with 0.
  static absl::StatusOr<CommandLine> Parse(const Usage& usage, std::span<char*> words);

  const std::string& argument(size_t index) const { return arguments_.at(index); }

  const std::vector<std::string>& arguments() const { return arguments_; }

  bool Has(const std::string& flag) const { return flags_.contains(flag); }
  // The last value given.
  std::string Get(const std::string& flag, std::string_view fallback = "") const;
  std::vector<std::string> GetAll(const std::string& flag) const;
  absl::StatusOr<absl::Duration> GetDuration(const std::string& flag,
                                             std::string_view fallback) const;
  absl::StatusOr<int64_t> GetSize(const std::string& flag, int64_t fallback) const;  // In bytes.

 private:
  std::vector<std::string> arguments_;
  std::map<std::string, std::vector<std::string>> flags_;
};

}  // namespace lockstep
