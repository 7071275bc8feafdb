#include "base/command_line.h"

#include <getopt.h>

#include <cmath>
#include <cstdlib>
#include <iostream>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_format.h"
#include "absl/strings/strip.h"
#include "base/error.h"
#include "base/exit_code.h"

namespace lockstep {
namespace {

std::string Spelling(const Flag& flag) {
  return absl::StrCat("--", flag.name, flag.value.empty() ? "" : " ", flag.value);
}

std::string Synopsis(const Usage& usage) {
  std::string line = absl::StrCat("usage: ", usage.command);
  for (const std::string_view argument : usage.arguments) absl::StrAppend(&line, " ", argument);
  for (const Flag& flag : usage.flags) {
    absl::StrAppend(&line, flag.required ? " " : " [", Spelling(flag), flag.required ? "" : "]");
  }
  return line;
}

}  // namespace

std::string Usage::Help() const {
  std::string help = absl::StrCat(Synopsis(*this), "\n\n", summary, "\n\n");
  for (const Flag& flag : flags)
    absl::StrAppendFormat(&help, "  %-28s %s%s\n", Spelling(flag), flag.help,
                          flag.variable != nullptr ? absl::StrCat(" [$", flag.variable, "]") : "");
  return help;
}

absl::StatusOr<CommandLine> CommandLine::Parse(const Usage& usage, std::span<char*> words) {
  const auto refuse = [&](const auto&... parts) {
    return BadInput(parts..., "\n", Synopsis(usage));
  };
  std::vector<option> options;
  options.reserve(usage.flags.size() + 2);
  for (const Flag& flag : usage.flags)
    options.push_back(
        {flag.name, flag.value.empty() ? no_argument : required_argument, nullptr, 0});
  options.push_back({"help", no_argument, nullptr, 'h'});
  options.push_back({});

  CommandLine line;
  optind = 0;
  int index = 0;
  int found = 0;
  while ((found = getopt_long(static_cast<int>(words.size()), words.data(), ":h", options.data(),
                              &index)) != -1) {
    if (found == 'h') {
      std::cout << usage.Help();
      std::exit(kExitDone);
    }
    if (found == '?') return refuse("unknown flag ", words[optind - 1]);
    if (found == ':' || (optarg != nullptr && *optarg == '\0'))
      return refuse(found == ':' ? words[optind - 1] : options[index].name, " needs a value");
    line.flags_[options[index].name].emplace_back(optarg == nullptr ? "" : optarg);
  }
  line.arguments_.assign(words.begin() + optind, words.end());
  const size_t wanted = usage.arguments.size();
  if (line.arguments_.size() < wanted)
    return refuse(usage.arguments[line.arguments_.size()], " is missing");
  if (line.arguments_.size() > wanted && !(wanted > 0 && usage.arguments.back().ends_with("...")))
    return refuse("unexpected argument ", line.arguments_[wanted]);
  for (const Flag& flag : usage.flags) {
    const char* inherited = flag.variable != nullptr ? std::getenv(flag.variable) : nullptr;
    if (inherited != nullptr && *inherited != '\0' && !line.Has(flag.name))
      line.flags_[flag.name] = {inherited};
    if (flag.required && !line.Has(flag.name)) return refuse(Spelling(flag), " is missing");
  }
  return line;
}

std::string CommandLine::Get(const std::string& flag, std::string_view fallback) const {
  return Has(flag) ? flags_.at(flag).back() : std::string(fallback);
}

std::vector<std::string> CommandLine::GetAll(const std::string& flag) const {
  return Has(flag) ? flags_.at(flag) : std::vector<std::string>();
}

absl::StatusOr<absl::Duration> CommandLine::GetDuration(const std::string& flag,
                                                        std::string_view fallback) const {
  absl::Duration time;
  if (absl::ParseDuration(Get(flag, fallback), &time) && time >= absl::ZeroDuration()) return time;
  return BadInput("--", flag, " is \"", Get(flag), "\". Write a time such as 30s or 10m.");
}

absl::StatusOr<int64_t> CommandLine::GetSize(const std::string& flag, int64_t fallback) const {
  if (!Has(flag)) return fallback;
  const std::string text = absl::AsciiStrToLower(Get(flag));
  const size_t end = std::min(text.find_first_not_of("0123456789. "), text.size());
  std::string_view unit = absl::StripSuffix(std::string_view(text).substr(end), "b");
  const bool binary = absl::ConsumeSuffix(&unit, "i");
  const size_t power = unit.size() == 1          ? std::string_view(" kmgt").find(unit)
                       : unit.empty() && !binary ? 0
                                                 : std::string_view::npos;
  double number = 0;
  // A small number with no unit is a slip, and not a count of bytes.
  if (power == std::string_view::npos || !absl::SimpleAtod(text.substr(0, end), &number) ||
      number <= 0 || (power == 0 && number < 1e5))
    return BadInput("--", flag, " is \"", Get(flag),
                    "\". Write a size with its unit, such as 80GB or 24GiB.");
  return static_cast<int64_t>(std::min(number * std::pow(binary ? 1024 : 1000, power), 0x1p62));
}

}  // namespace lockstep
