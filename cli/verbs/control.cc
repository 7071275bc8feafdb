// lockstep pause, resume, checkpoint and stop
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

using Kind = v1::CommandRequest::Kind;

constexpr absl::Duration kPoll = absl::Milliseconds(50);

int64_t FailedCheckpoints(const v1::RunStatus& status) {
  const auto& events = status.totals().events();
  return events.contains(v1::Event::KIND_CHECKPOINT_FAILED)
             ? events.at(v1::Event::KIND_CHECKPOINT_FAILED)
             : 0;
}

// Whether a command that was accepted at `before` has had its effect, or why it will not.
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

template <Kind kKind>
absl::StatusOr<int> Control(const CommandLine& line) {
  ASSIGN_OR_RETURN(const absl::Duration wait, line.GetDuration("wait", "10m"));
  ASSIGN_OR_RETURN(const OperatorClient client, OperatorClient::Open(line));
  ASSIGN_OR_RETURN(const v1::RunStatus accepted, client.Command(kKind));
  v1::RunStatus status = accepted;
  for (const absl::Time deadline = absl::Now() + wait; wait > absl::ZeroDuration();) {
    ASSIGN_OR_RETURN(const bool done, HasTakenEffect(kKind, accepted, status));
    if (done) break;
    if (absl::Now() > deadline)
      return absl::UnavailableError(
          "the command stands, but has not yet taken effect. See `lockstep status`.");
    absl::SleepFor(kPoll);
    const absl::StatusOr<v1::RunStatus> newer = client.GetStatus();
    if (newer.ok()) status = *newer;
    if (!newer.ok() && kKind == v1::CommandRequest::KIND_STOP) {
      Log("the coordinator took the command, and has gone. Its log says how the run ended.");
      std::cout << (line.Has("json") ? ToJson(status).dump() + "\n" : "");
      return kExitDone;
    }
  }
  const int64_t saved = status.totals().checkpoint_step(),
                recorded = accepted.head().decision().step();
  if (kKind != v1::CommandRequest::KIND_RESUME && wait > absl::ZeroDuration() && saved < recorded)
    Log(absl::StrCat("the run is recovering, so steps ", saved + 1, " to ", recorded,
                     " are in no checkpoint, and will be redone"));
  std::cout << (line.Has("json") ? ToJson(status).dump() + "\n" : ToText(status));
  return kExitDone;
}

template <Kind kKind>
Verb VerbFor(std::string_view command, std::string_view summary) {
  return {{.command = command,
           .summary = summary,
           .flags = OperatorClient::With(
               {{"wait", "TIME", "how long to wait for it to take effect (10m; 0s does not)"}})},
          Control<kKind>};
}

}  // namespace

std::vector<Verb> ControlVerbs() {
  using Request = v1::CommandRequest;
  return {
      VerbFor<Request::KIND_PAUSE>("lockstep pause",
                                   "Holds a run after its open step, with a checkpoint."),
      VerbFor<Request::KIND_RESUME>("lockstep resume", "Lets a paused run go on."),
      VerbFor<Request::KIND_CHECKPOINT>("lockstep checkpoint", "Writes a checkpoint now."),
      VerbFor<Request::KIND_STOP>(
          "lockstep stop", "Ends a run with a checkpoint, from which it can be started again.")};
}

}  // namespace lockstep
