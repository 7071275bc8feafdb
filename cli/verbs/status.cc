// lockstep status
#include <unistd.h>

#include <iostream>

#include "absl/time/clock.h"
#include "base/command_line.h"
#include "base/exit_code.h"
#include "base/log.h"
#include "base/status_macros.h"
#include "cli/operator_client.h"
#include "cli/render/views.h"
#include "cli/verbs/verbs.h"

namespace lockstep {
namespace {

absl::StatusOr<int> Status(const CommandLine& line) {
  ASSIGN_OR_RETURN(const OperatorClient client, OperatorClient::Open(line));
  const bool watch = line.Has("watch");
  for (bool first = true;; first = false, absl::SleepFor(absl::Seconds(1))) {
    const absl::StatusOr<v1::RunStatus> status = client.GetStatus();
    // A watch outlasts a restart of the coordinator.
    if (!status.ok() && (first || !absl::IsUnavailable(status.status()))) return status.status();
    if (watch && !line.Has("json"))
      std::cout << (isatty(STDOUT_FILENO) != 0 ? "\x1b[H\x1b[J" : "\n") << std::flush;
    if (!status.ok()) {
      Log(status.status().message());
      continue;
    }
    std::cout << (line.Has("json") ? ToJson(*status).dump() + "\n" : ToText(*status)) << std::flush;
    if (!watch || (status->state() >= v1::STATE_DONE && status->state() != v1::STATE_NOT_RUNNING))
      return kExitDone;
  }
}

}  // namespace

Verb StatusVerb() {
  return {
      {.command = "lockstep status",
       .summary = "Shows how a run is doing, who is missing, and what to do next.",
       .flags = OperatorClient::With({{"watch", "", "again every second, until the run ends"}})},
      Status};
}

}  // namespace lockstep
