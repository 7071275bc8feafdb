#include "base/command_line.h"

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <iostream>
#include <optional>

#include "CLI/CLI.hpp"
#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_format.h"
#include "absl/strings/strip.h"
#include "base/error.h"
#include "base/exit_code.h"
#include "base/release.h"
#include "base/status_macros.h"

namespace lockstep {
namespace {

// Reads a size such as "80GB", "24 GiB" or "1.5t", in bytes.
std::optional<int64_t> ParseSize(std::string_view written) {
  const std::string text = absl::AsciiStrToLower(written);
  const size_t end = std::min(text.find_first_not_of("0123456789. "), text.size());
  std::string_view unit = absl::StripSuffix(std::string_view(text).substr(end), "b");
  const bool binary = absl::ConsumeSuffix(&unit, "i");
  const size_t power = unit.size() == 1          ? std::string_view(" kmgt").find(unit)
                       : unit.empty() && !binary ? 0
                                                 : std::string_view::npos;
  double number = 0;
  // Someone who writes "80" has forgotten the unit, and does not mean 80 bytes.
  if (power == std::string_view::npos || !absl::SimpleAtod(text.substr(0, end), &number) ||
      number <= 0 || (power == 0 && number < 1e5))
    return std::nullopt;
  return static_cast<int64_t>(std::min(number * std::pow(binary ? 1024 : 1000, power), 0x1p62));
}

bool IsInBrackets(std::string_view value) { return value.starts_with('[') && value.ends_with(']'); }

// CLI11 reads "[a,b]" as a list of two values. Doubling every character is its way to quote one.
std::string QuoteBrackets(std::string_view value) {
  if (!IsInBrackets(value)) return std::string(value);
  std::string quoted;
  for (const char character : value) quoted.append(2, character);
  return quoted;
}

std::string UnquoteBrackets(std::string_view quoted) {
  if (!IsInBrackets(quoted)) return std::string(quoted);
  std::string value;
  for (size_t i = 0; i < quoted.size(); i += 2) value += quoted[i];
  return value;
}

}  // namespace

CommandLine::Option& CommandLine::Option::Required() {
  required_ = true;
  return *this;
}

CommandLine::Option& CommandLine::Option::OrVariable(std::string variable) {
  variable_ = std::move(variable);
  return *this;
}

std::string CommandLine::Option::Spelling() const {
  if (name_.empty()) return value_name_;
  return absl::StrCat("--", name_, value_name_.empty() ? "" : " ", value_name_);
}

CommandLine::CommandLine(std::string command, std::string summary, std::span<char* const> words)
    : command_(std::move(command)), summary_(std::move(summary)) {
  help_flag_.name_ = "help";
  if (!words.empty()) words_.assign(words.begin() + 1, words.end());
}

void CommandLine::AddArgument(std::string name, std::string* field) {
  Option& argument = arguments_.emplace_back().Required();
  argument.value_name_ = std::move(name);
  argument.store_ = [field](const Option::Values& values) {
    *field = values.back();
    return absl::OkStatus();
  };
}

void CommandLine::AddArguments(const std::string& name, std::vector<std::string>* field) {
  Option& argument = arguments_.emplace_back().Required();
  argument.value_name_ = name + "...";
  argument.takes_the_rest_ = true;
  argument.store_ = [field](const Option::Values& values) {
    *field = values;
    return absl::OkStatus();
  };
}

void CommandLine::AddMoreArguments(const std::string& name, std::vector<std::string>* field) {
  AddArguments(name, field);
  arguments_.back().value_name_ = "[" + name + "...]";
  arguments_.back().required_ = false;
}

void CommandLine::AddPassedOn(const std::string& name, std::vector<std::string>* field) {
  const auto dashes = std::ranges::find(words_, "--");
  if (dashes != words_.end()) field->assign(dashes + 1, words_.end());
  words_.erase(dashes, words_.end());
  passed_on_ = absl::StrCat(" [-- ", name, "...]");
}

CommandLine::Option& CommandLine::AddFlag(std::string name, std::string value_name,
                                          std::string help) {
  Option& flag = flags_.emplace_back();
  flag.name_ = std::move(name);
  flag.value_name_ = std::move(value_name);
  flag.help_ = std::move(help);
  return flag;
}

CommandLine::Option& CommandLine::AddSwitch(std::string name, bool* field, std::string help) {
  Option& flag = AddFlag(std::move(name), "", std::move(help));
  flag.store_ = [field](const Option::Values&) {
    *field = true;
    return absl::OkStatus();
  };
  return flag;
}

CommandLine::Option& CommandLine::AddText(std::string name, std::string value_name,
                                          std::string* field, std::string help) {
  Option& flag = AddFlag(std::move(name), std::move(value_name), std::move(help));
  flag.store_ = [field](const Option::Values& values) {
    *field = values.back();
    return absl::OkStatus();
  };
  return flag;
}

CommandLine::Option& CommandLine::AddList(std::string name, std::string value_name,
                                          std::vector<std::string>* field, std::string help) {
  Option& flag = AddFlag(std::move(name), std::move(value_name), std::move(help));
  flag.store_ = [field](const Option::Values& values) {
    *field = values;
    return absl::OkStatus();
  };
  return flag;
}

CommandLine::Option& CommandLine::AddNumber(const std::string& name, int least, int most,
                                            int* field, std::string help) {
  Option& flag = AddFlag(name, "N", std::move(help));
  flag.store_ = [=](const Option::Values& values) {
    if (absl::SimpleAtoi(values.back(), field) && *field >= least && *field <= most)
      return absl::OkStatus();
    return BadInput("--", name, " is \"", values.back(), "\". Use a number from ", least, " to ",
                    most, ".");
  };
  return flag;
}

CommandLine::Option& CommandLine::AddDuration(const std::string& name, absl::Duration* field,
                                              std::string help) {
  Option& flag = AddFlag(name, "TIME", std::move(help));
  flag.store_ = [=](const Option::Values& values) {
    if (absl::ParseDuration(values.back(), field) && *field >= absl::ZeroDuration())
      return absl::OkStatus();
    return BadInput("--", name, " is \"", values.back(), "\". Write a time such as 30s or 10m.");
  };
  return flag;
}

CommandLine::Option& CommandLine::AddSize(const std::string& name, int64_t* bytes,
                                          std::string help) {
  Option& flag = AddFlag(name, "SIZE", std::move(help));
  flag.store_ = [=](const Option::Values& values) {
    const std::optional<int64_t> size = ParseSize(values.back());
    if (!size)
      return BadInput("--", name, " is \"", values.back(),
                      "\". Write a size with its unit, such as 80GB or 24GiB.");
    *bytes = *size;
    return absl::OkStatus();
  };
  return flag;
}

absl::Status CommandLine::Parse() const {
  if (words_.size() == 1 && words_[0] == "--version") {
    std::cout << command_ << " " << kRelease << "\n";
    ExitWithoutTeardown(kExitDone);
  }
  CLI::App app(summary_, command_);
  std::vector<std::pair<const Option*, const CLI::Option*>> options;
  for (const Option& argument : arguments_) {
    CLI::Option* option =
        app.add_option(absl::StrCat("argument", options.size()))->required(argument.required_);
    if (argument.takes_the_rest_) option->expected(1, -1)->allow_extra_args();
    options.emplace_back(&argument, option);
  }
  for (const Option& flag : flags_) {
    const std::string name = "--" + flag.name_;
    CLI::Option* option = flag.value_name_.empty() ? app.add_flag(name) : app.add_option(name);
    options.emplace_back(&flag, option->take_all()->required(flag.required_));
  }

  ASSIGN_OR_RETURN(std::vector<std::string> words, WordsForCli11());
  std::ranges::reverse(words);  // CLI11 takes words from the back.
  try {
    app.parse(std::move(words));
  } catch (const CLI::CallForHelp&) {
    std::cout << Help();
    ExitWithoutTeardown(kExitDone);
  } catch (const CLI::ParseError& error) {
    // The first remaining word is the "--" that WordsForCli11() puts before the arguments.
    if (app.remaining_size() > 0)
      return Refuse("unexpected argument " + UnquoteBrackets(app.remaining().at(1)));
    for (const auto& [ours, parsed] : options) {
      if (ours->required_ && parsed->empty()) return Refuse(ours->Spelling() + " is missing");
    }
    return Refuse(error.what());
  }
  for (const auto& [ours, parsed] : options) {
    if (!parsed->empty()) RETURN_IF_ERROR(ours->store_(parsed->results()));
  }
  return absl::OkStatus();
}

// The released syntax is that of GNU getopt_long, and CLI11's differs. CLI11 has no abbreviations,
// splits a value in brackets, accepts "--switch=no", and after "--flag=" takes the next word as the
// value. So this spells each flag in full, in the one form that both read alike.
absl::StatusOr<std::vector<std::string>> CommandLine::WordsForCli11() const {
  std::vector<std::string> flags, arguments = {"--"};
  // The variables go first, so that a flag overrides its variable.
  for (const Option& flag : flags_) {
    const char* value = flag.variable_.empty() ? nullptr : std::getenv(flag.variable_.c_str());
    if (value != nullptr && *value != '\0')
      flags.push_back(absl::StrCat("--", flag.name_, "=", QuoteBrackets(value)));
  }
  bool flags_ended = false;
  for (size_t next = 0; next < words_.size();) {
    const std::string_view word = words_[next++];
    if (flags_ended || word.size() < 2 || word[0] != '-') {
      arguments.push_back(QuoteBrackets(word));
      continue;
    }
    if (word == "--") {
      flags_ended = true;
      continue;
    }
    const size_t equals = word.find('=');
    const bool has_value = equals != std::string_view::npos;
    ASSIGN_OR_RETURN(const Option* flag, FindFlag(word.substr(0, equals)));
    const std::string name = "--" + flag->name_;
    if (flag->value_name_.empty()) {
      if (has_value) return Refuse(name + " takes no value");
      if (flag == &help_flag_) return std::vector{name};
      flags.push_back(name);
      continue;
    }
    std::string_view value;
    if (has_value) {
      value = word.substr(equals + 1);
    } else if (next < words_.size()) {
      value = words_[next++];
    }
    if (value.empty()) return Refuse(name + " needs a value");
    flags.push_back(absl::StrCat(name, "=", QuoteBrackets(value)));
  }
  flags.insert(flags.end(), arguments.begin(), arguments.end());
  return flags;
}

// Any start of a flag's name selects the first flag that begins so. The abbreviation is refused if
// it fits both a switch and a flag with a value, since the next word would have two readings.
absl::StatusOr<const CommandLine::Option*> CommandLine::FindFlag(std::string_view typed) const {
  if (typed.starts_with("-h")) return &help_flag_;
  std::vector<const Option*> matches;
  if (std::string_view start = typed; absl::ConsumePrefix(&start, "--") && !start.empty()) {
    for (const Option& flag : flags_) {
      if (flag.name_ == start) return &flag;
      if (flag.name_.starts_with(start)) matches.push_back(&flag);
    }
    if (help_flag_.name_.starts_with(start)) matches.push_back(&help_flag_);
  }
  if (matches.empty()) return Refuse(absl::StrCat("unknown flag ", typed));
  for (const Option* other : matches) {
    if (other->value_name_.empty() != matches[0]->value_name_.empty())
      return Refuse(absl::StrCat(typed, " could be --", matches[0]->name_, " or --", other->name_));
  }
  return matches[0];
}

absl::Status CommandLine::Refuse(std::string_view cause) const {
  return WithUsage(BadInput(cause), Synopsis());
}

std::string CommandLine::Synopsis() const {
  std::string line = "usage: " + command_;
  for (const Option& argument : arguments_) absl::StrAppend(&line, " ", argument.Spelling());
  for (const Option& flag : flags_)
    absl::StrAppend(&line, flag.required_ ? " " : " [", flag.Spelling(), flag.required_ ? "" : "]");
  return line + passed_on_;
}

std::string CommandLine::Help() const {
  std::string help = absl::StrCat(Synopsis(), "\n\n", summary_, "\n\n");
  for (const Option& flag : flags_)
    absl::StrAppendFormat(&help, "  %-28s %s%s\n", flag.Spelling(), flag.help_,
                          flag.variable_.empty() ? "" : absl::StrCat(" [$", flag.variable_, "]"));
  return help;
}

}  // namespace lockstep
