// The verbs of the `lockstep` command. Each has a file of its own.
#pragma once

#include "absl/status/statusor.h"
#include "base/command_line.h"

namespace lockstep {

struct Verb {
  Usage usage;
  absl::StatusOr<int> (*run)(const CommandLine& line);  // Returns the exit code.
};

Verb TrainVerb();
Verb HistoryVerb();
Verb ExportVerb();
Verb PrepareVerb();
Verb EvalVerb();
Verb PlanVerb();
Verb StatusVerb();
Verb ExplainVerb();
Verb DoctorVerb();
std::vector<Verb> ControlVerbs();

}  // namespace lockstep
