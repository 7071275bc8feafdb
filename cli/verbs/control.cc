// `lockstep pause`, `resume`, `checkpoint` and `stop` send a command, and wait for its effect.
#include <iostream>

#include "absl/time/clock.h"
#include "base/command_line.h"
#include "base/exit_code.h"
#include "base/log.h"
#include "base/status_macros.h"
#include "cli/operator_client.h"
#include "cli/render/views.h"
#include "cli/verbs/verbs.h"
#include "coordinator/core/rows.h"

namespace lockstep {
namespace {

using Kind = v1::CommandRequest::Kind;

constexpr absl::Duration kPoll = absl::Milliseconds(50);

int64_t FailedCheckpoints(const v1::RunStatus& status) {
  return CountOf(v1::Event::KIND_CHECKPOINT_FAILED, status.totals());
}

// Returns whether the command has had its effect by `now`, or an error if it never will. `before`
// is the run's status when the coordinator accepted the command.
absl::StatusOr<bool> HasTakenEffect(Kind kind, const v1::RunStatus& before,
                                    const v1::RunStatus& now) {
  if (now.state() == v1::STATE_DIVERGED || now.state() == v1::STATE_FAILED)
    return absl::UnavailableError("the run has ended: " + now.detail());
  if (now.state() == v1::STATE_DONE || now.state() == v1::STATE_STOPPED) return true;
  if (kind == v1::CommandRequest::KIND_RESUME) return true;
  if (kind == v1::CommandRequest::KIND_PAUSE && now.state() == v1::STATE_PAUSED) return true;
  if (kind == v1::CommandRequest::KIND_CHECKPOINT &&
      now.totals().checkpoint_step() >= before.position())
    return true;
  if (FailedCheckpoints(now) > FailedCheckpoints(before))
    return absl::UnavailableError(
        "its checkpoint failed. The coordinator's log and `lockstep history --events` say why.");
  if (kind == v1::CommandRequest::KIND_CHECKPOINT && now.state() == v1::STATE_TRAINING &&
      !now.checkpoint_under_way())
    return absl::UnavailableError("a recovery cut the checkpoint short. Ask again.");
  return false;
}

absl::StatusOr<int> SendCommand(Kind kind, CommandLine& line) {
  ControlFlags flags;
  flags.AddWithWaitTo(line);
  RETURN_IF_ERROR(line.Parse());

  const bool waits = flags.wait > absl::ZeroDuration();
  ASSIGN_OR_RETURN(const OperatorClient client, OperatorClient::Open(flags));
  ASSIGN_OR_RETURN(const v1::RunStatus accepted, client.Command(kind));
  if (!accepted.warning().empty()) Log("warning: " + accepted.warning());
  v1::RunStatus status = accepted;
  for (const absl::Time deadline = absl::Now() + flags.wait; waits;) {
    ASSIGN_OR_RETURN(const bool done, HasTakenEffect(kind, accepted, status));
    if (done) break;
    if (absl::Now() > deadline)
      return absl::UnavailableError(
          "the command stands, but has not yet taken effect. See `lockstep status`.");
    absl::SleepFor(kPoll);
    const absl::StatusOr<v1::RunStatus> newer = client.GetStatus();
    if (newer.ok()) status = *newer;
    if (!newer.ok() && kind == v1::CommandRequest::KIND_STOP) {
      Log("the coordinator took the command, and has gone. Its log says how the run ended.");
      std::cout << (flags.json ? ToJson(status).dump() + "\n" : "");
      return kExitDone;
    }
  }
  const int64_t saved = status.totals().checkpoint_step(),
                recorded = accepted.head().decision().step();
  if (kind != v1::CommandRequest::KIND_RESUME && waits && saved < recorded &&
      status.workload() != v1::WORKLOAD_EXTERNAL)
    Log(absl::StrCat("the run is recovering, so steps ", saved + 1, " to ", recorded,
                     " are in no checkpoint, and will be redone"));
  std::cout << (flags.json ? ToJson(status).dump() + "\n" : ToText(status));
  return kExitDone;
}

}  // namespace

absl::StatusOr<int> PauseVerb(CommandLine& line) {
  return SendCommand(v1::CommandRequest::KIND_PAUSE, line);
}

absl::StatusOr<int> ResumeVerb(CommandLine& line) {
  return SendCommand(v1::CommandRequest::KIND_RESUME, line);
}

absl::StatusOr<int> CheckpointVerb(CommandLine& line) {
  return SendCommand(v1::CommandRequest::KIND_CHECKPOINT, line);
}

absl::StatusOr<int> StopVerb(CommandLine& line) {
  return SendCommand(v1::CommandRequest::KIND_STOP, line);
}

}  // namespace lockstep
