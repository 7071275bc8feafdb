// lockstep
#include <iostream>

#include "absl/strings/str_format.h"
#include "base/command_line.h"
#include "base/error.h"
#include "base/exit_code.h"
#include "base/status_macros.h"
#include "cli/verbs/verbs.h"

namespace lockstep {
namespace {

absl::StatusOr<int> Main(std::span<char*> words) {
  const std::string word = words.size() > 1 ? words[1] : "";
  std::string help = "usage: lockstep COMMAND [--help]\n";
  std::vector<Verb> verbs = {TrainVerb(), HistoryVerb(), ExportVerb(),  PrepareVerb(), EvalVerb(),
                             PlanVerb(),  StatusVerb(),  ExplainVerb(), DoctorVerb()};
  std::ranges::move(ControlVerbs(), std::back_inserter(verbs));
  for (const Verb& verb : verbs) {
    if (verb.usage.command == "lockstep " + word) {
      ASSIGN_OR_RETURN(const CommandLine line, CommandLine::Parse(verb.usage, words.subspan(1)));
      return verb.run(line);
    }
    absl::StrAppendFormat(&help, "\n  %-20s %s", verb.usage.command, verb.usage.summary);
  }
  if (word != "--help" && word != "-h" && word != "help") {
    return BadInput(word.empty() ? "the command is missing" : "unknown command " + word, "\n",
                    help);
  }
  std::cout << help << "\n";
  return kExitDone;
}

}  // namespace
}  // namespace lockstep

int main(int argc, char** argv) {
  return lockstep::Conclude(lockstep::Main(std::span(argv, argc)));
}
