// `lockstep set` and `lockstep rollback` change the course of a run, live or not.
#include <iostream>
#include <limits>

#include "absl/strings/numbers.h"
#include "absl/time/clock.h"
#include "base/error.h"
#include "base/exit_code.h"
#include "base/log.h"
#include "base/status_macros.h"
#include "base/text.h"
#include "cli/operator_client.h"
#include "cli/render/views.h"
#include "cli/verbs/verbs.h"
#include "coordinator/core/rows.h"

namespace lockstep {
namespace {

constexpr absl::Duration kPoll = absl::Milliseconds(50);

int64_t Dropped(const v1::RunStatus& status) {
  return CountOf(v1::Event::KIND_COMMAND_DROPPED, status.totals());
}

absl::StatusOr<int> Intervene(v1::CommandRequest request,
                              const std::vector<std::string>& assignments,
                              const ControlFlags& flags) {
  for (const std::string& one : assignments) {
    if (!IsUtf8(one)) return BadInput(one, ": is not UTF-8. Write KEY=VALUE.");
    request.add_assignments(one);
  }
  ASSIGN_OR_RETURN(const OperatorClient client, OperatorClient::Open(flags));
  const int64_t dropped_before = Dropped(client.GetStatus().value_or(v1::RunStatus()));
  ASSIGN_OR_RETURN(v1::RunStatus status, client.Intervene(request));
  const auto waiting = [&] {
    return status.interventions() > 0 && status.state() < v1::STATE_DONE;
  };
  for (const absl::Time deadline = absl::Now() + flags.wait;
       flags.wait > absl::ZeroDuration() && waiting(); absl::SleepFor(kPoll)) {
    if (absl::Now() > deadline)
      return absl::UnavailableError(
          "the command stands, but has not yet taken effect. See `lockstep status`.");
    status = client.GetStatus().value_or(status);
  }
  if (Dropped(status) > dropped_before)
    return BadInput(
        "the run has moved on, and could not follow. `lockstep history --events` says why.");
  if (status.interventions() > 0 && !waiting())
    Log("the run is not going, so this is recorded, and takes effect at its next start");
  std::cout << (flags.json ? ToJsonLine(ToJson(status)) + "\n" : ToText(status));
  return kExitDone;
}

}  // namespace

absl::StatusOr<int> SetVerb(CommandLine& line) {
  ControlFlags flags;
  std::vector<std::string> assignments;
  line.AddArguments("KEY=VALUE", &assignments);
  flags.AddWithWaitTo(line);
  RETURN_IF_ERROR(line.Parse());

  v1::CommandRequest request;
  request.set_kind(v1::CommandRequest::KIND_SET);
  return Intervene(request, assignments, flags);
}

absl::StatusOr<int> RollbackVerb(CommandLine& line) {
  ControlFlags flags;
  std::string step_text;
  int skip = 0;
  std::vector<std::string> assignments;
  line.AddArgument("STEP", &step_text);
  line.AddNumber("skip", 0, std::numeric_limits<int>::max(), &skip,
                 "pass over so many of the batches that follow that step (0)");
  line.AddList("set", "KEY=VALUE", &assignments,
               "change a key, as `lockstep set` does; may be repeated");
  flags.AddWithWaitTo(line);
  RETURN_IF_ERROR(line.Parse());

  int64_t step = 0;
  if (!absl::SimpleAtoi(step_text, &step) || step < 0)
    return BadInput("STEP is \"", step_text, "\". Give the last step to keep, or 0 for none.");
  v1::CommandRequest request;
  request.set_kind(v1::CommandRequest::KIND_ROLLBACK);
  request.set_step(step);
  request.set_skip(skip);
  return Intervene(request, assignments, flags);
}

}  // namespace lockstep
