// The verbs of the `lockstep` command, which cli/main.cc lists. Each one adds its flags to `line`,
// parses it, does its work and returns the exit code.
#pragma once

#include "absl/status/statusor.h"
#include "base/command_line.h"

namespace lockstep {

absl::StatusOr<int> TrainVerb(CommandLine& line);
absl::StatusOr<int> WorkersVerb(CommandLine& line);
absl::StatusOr<int> StewardVerb(CommandLine& line);
absl::StatusOr<int> RelayVerb(CommandLine& line);
absl::StatusOr<int> CheckVerb(CommandLine& line);
absl::StatusOr<int> HistoryVerb(CommandLine& line);
absl::StatusOr<int> ExportVerb(CommandLine& line);
absl::StatusOr<int> PrepareVerb(CommandLine& line);
absl::StatusOr<int> EvalVerb(CommandLine& line);
absl::StatusOr<int> PlanVerb(CommandLine& line);
absl::StatusOr<int> StatusVerb(CommandLine& line);
absl::StatusOr<int> ExplainVerb(CommandLine& line);
absl::StatusOr<int> DoctorVerb(CommandLine& line);
absl::StatusOr<int> ForkVerb(CommandLine& line);

// These two are in intervene.cc.
absl::StatusOr<int> SetVerb(CommandLine& line);
absl::StatusOr<int> RollbackVerb(CommandLine& line);

// These four are in control.cc.
absl::StatusOr<int> PauseVerb(CommandLine& line);
absl::StatusOr<int> ResumeVerb(CommandLine& line);
absl::StatusOr<int> CheckpointVerb(CommandLine& line);
absl::StatusOr<int> StopVerb(CommandLine& line);

}  // namespace lockstep
