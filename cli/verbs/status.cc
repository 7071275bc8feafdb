// `lockstep status` shows how a run is doing, once or every second.
#include <unistd.h>

#include <iostream>

#include "absl/time/clock.h"
#include "base/command_line.h"
#include "base/error.h"
#include "base/exit_code.h"
#include "base/log.h"
#include "base/status_macros.h"
#include "cli/operator_client.h"
#include "cli/render/views.h"
#include "cli/verbs/verbs.h"

namespace lockstep {
namespace {

struct StatusFlags : OperatorFlags {
  bool watch = false;
};

// A watch outlasts a restart of the coordinator, so it ends only on an error that a restart leaves.
bool EndsAWatch(const absl::Status& error) {
  return ClassOf(error) == ErrorClass::kJob || ClassOf(error) == ErrorClass::kCorruption;
}

}  // namespace

absl::StatusOr<int> StatusVerb(CommandLine& line) {
  StatusFlags flags;
  line.AddSwitch("watch", &flags.watch, "again every second, until the run ends");
  flags.AddTo(line);
  RETURN_IF_ERROR(line.Parse());

  ASSIGN_OR_RETURN(const OperatorClient client, OperatorClient::Open(flags));
  for (bool first = true;; first = false, absl::SleepFor(absl::Seconds(1))) {
    const absl::StatusOr<v1::RunStatus> status = client.GetStatus();
    if (!status.ok() && (first || EndsAWatch(status.status()))) return status.status();
    if (flags.watch && !flags.json)
      std::cout << (isatty(STDOUT_FILENO) != 0 ? "\x1b[H\x1b[J" : "\n") << std::flush;
    if (!status.ok()) {
      Log(status.status().message());
      continue;
    }
    std::cout << (flags.json ? ToJson(*status).dump() + "\n" : ToText(*status)) << std::flush;
    if (!flags.watch ||
        (status->state() >= v1::STATE_DONE && status->state() != v1::STATE_NOT_RUNNING))
      return kExitDone;
  }
}

}  // namespace lockstep
