// The flags and arguments of a program, each bound to a typed field. CLI11 does the parsing. Its
// header takes 15 s to compile, so only command_line.cc includes it.
//
//   line.AddArgument("JOB", &flags.job);
//   line.AddText("run-dir", "DIR", &flags.run_dir, "where the record goes").Required();
//   RETURN_IF_ERROR(line.Parse());
#pragma once

#include <cstdint>
#include <deque>
#include <functional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/time.h"

namespace lockstep {

// Every field must stay alive until Parse() returns. A field keeps its value if its flag is not
// given, so its initializer is the default. Not thread-safe.
class CommandLine {
 public:
  // One flag or positional argument. CommandLine owns it.
  class Option {
   public:
    Option& Required();
    // The environment variable stands in for the flag, unless the variable is empty.
    Option& OrVariable(std::string variable);

   private:
    friend class CommandLine;
    using Values = std::vector<std::string>;

    std::string Spelling() const;  // Such as "--run-dir DIR".

    std::string name_;        // Without the dashes. Empty for a positional argument.
    std::string value_name_;  // What the help calls the value. Empty for a switch.
    std::string help_;
    std::string variable_;
    bool required_ = false;
    bool takes_the_rest_ = false;
    // Gets every value that was given, in order, and is not called if there is none.
    std::function<absl::Status(const Values&)> store_;
  };

  // `command` is what the user types, such as "lockstep train". The first of `words` is the
  // command's own name, as in argv.
  CommandLine(std::string command, std::string summary, std::span<char* const> words);

  // AddArguments() takes one or more, and AddMoreArguments() any number. Either must come last.
  void AddArgument(std::string name, std::string* field);
  void AddArguments(const std::string& name, std::vector<std::string>* field);
  void AddMoreArguments(const std::string& name, std::vector<std::string>* field);

  // The words after "--" are for another program, and may be none. A command that takes them has no
  // positional argument.
  void AddPassedOn(const std::string& name, std::vector<std::string>* field);

  // `name` has no dashes. A flag that is repeated keeps its last value, except in AddList(). No
  // flag accepts an empty value, so a text field that is still empty was not given.
  Option& AddSwitch(std::string name, bool* field, std::string help);
  Option& AddText(std::string name, std::string value_name, std::string* field, std::string help);
  Option& AddList(std::string name, std::string value_name, std::vector<std::string>* field,
                  std::string help);
  Option& AddNumber(const std::string& name, int least, int most, int* field, std::string help);
  Option& AddDuration(const std::string& name, absl::Duration* field, std::string help);
  Option& AddSize(const std::string& name, int64_t* bytes, std::string help);

  // Fills the fields, or returns an error of class kJob. On --help or -h it prints Help() and
  // exits the process with 0. On --version alone it prints the release, and does the same.
  absl::Status Parse() const;

  std::string Help() const;

 private:
  Option& AddFlag(std::string name, std::string value_name, std::string help);
  absl::StatusOr<const Option*> FindFlag(std::string_view typed) const;
  absl::StatusOr<std::vector<std::string>> WordsForCli11() const;
  absl::Status Refuse(std::string_view cause) const;
  std::string Synopsis() const;

  std::string command_;
  std::string summary_;
  std::vector<std::string> words_;  // Without the command's name.
  std::vector<Option> arguments_;
  std::deque<Option> flags_;  // A deque, so that adding a flag moves no earlier one.
  Option help_flag_;
  std::string passed_on_;  // How the synopsis shows them.
};

}  // namespace lockstep
