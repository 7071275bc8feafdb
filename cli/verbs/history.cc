// lockstep history
#include <iostream>

#include "absl/strings/match.h"
#include "absl/strings/str_format.h"
#include "absl/time/time.h"
#include "base/command_line.h"
#include "base/error.h"
#include "base/exit_code.h"
#include "base/status_macros.h"
#include "cli/render/plot.h"
#include "cli/render/views.h"
#include "cli/verbs/verbs.h"
#include "coordinator/core/decide.h"
#include "coordinator/core/names.h"
#include "coordinator/record/record.h"
#include "storage/file.h"

namespace lockstep {
namespace {

void PrintJson(const v1::StepRecord& step) { std::cout << ToJson(step) << "\n"; }

void PrintRow(const v1::StepRecord& step) {
  const v1::Decision& decision = step.decision();
  const auto if_applied = [&](double value) {
    return decision.apply() ? absl::StrFormat("%.4g", value) : "-";
  };
  std::cout << absl::StrFormat(
      "%8d %9.4f %10s %8s %11.10g %10.3e %8.3f%s\n", decision.step(), step.loss(),
      if_applied(step.grad_norm()), if_applied(decision.clip_coefficient()), decision.loss_scale(),
      decision.learning_rate(), step.seconds(),
      (step.has_validation_loss()
           ? absl::StrFormat("  validation loss %.4f", step.validation_loss())
           : "") +
          (decision.apply() ? "" : "  skipped: " + DescribeSkip(step)));
}

std::string TimeOf(const v1::Event& event) {
  return absl::FormatTime("%Y-%m-%dT%H:%M:%E3SZ", absl::FromUnixMicros(event.unix_micros()),
                          absl::UTCTimeZone());
}

void PrintEventJson(int64_t, const v1::Event& event) {
  Json row = {{"time", TimeOf(event)},
              {"kind", NameOf(event.kind())},
              {"step", event.step()},
              {"generation", event.generation()},
              {"message", event.message()}};
  if (event.cause() != v1::CAUSE_NONE) row["cause"] = NameOf(event.cause());
  if (event.kind() == v1::Event::KIND_RECOVERY) row["steps_redone"] = event.steps_redone();
  if (event.has_rank()) row["rank"] = event.rank();
  if (event.has_worker())
    row["worker"] = {{"host", event.worker().host()}, {"pid", event.worker().pid()}};
  std::cout << row << "\n";
}

void PrintEventRow(int64_t, const v1::Event& event) {
  std::cout << absl::StrFormat("%s %8d  %-18s %s\n", TimeOf(event), event.step(),
                               NameOf(event.kind()), Printable(event.message()));
}

absl::Status PrintSteps(const Record& record, bool json) {
  if (!json) {
    std::cout << absl::StrFormat("%8s %9s %10s %8s %11s %10s %8s\n", "step", "loss", "grad norm",
                                 "clip", "loss scale", "lr", "seconds");
  }
  return record.ForEachStepAfter(0, json ? PrintJson : PrintRow);
}

absl::Status PrintEvents(const Record& record, bool json) {
  if (!json) std::cout << absl::StrFormat("%-24s %8s  %s\n", "time", "step", "event");
  return record.ForEachEventAfter(0, json ? PrintEventJson : PrintEventRow);
}

absl::StatusOr<int> Draw(const Record& record, const std::string& file, bool json) {
  if (!absl::EndsWithIgnoreCase(file, ".svg"))
    return BadInput("--plot is ", file, ". Name a file that ends in .svg.");
  ASSIGN_OR_RETURN(const Record::Header header, record.ReadHeader());
  const int64_t steps = header.state.head().decision().step();
  Plot plot(steps, header.job.spec().optimizer().clip_norm());
  RETURN_IF_ERROR(record.ForEachStepAfter(0, [&](const v1::StepRecord& step) { plot.Add(step); }));
  if (const absl::Status written = WriteFileAtomically(file, plot.ToSvg()); !written.ok())
    return BadInput(written.message(), ". Change --plot.");
  std::cout << (json ? Dump({{"plot", file}, {"steps", steps}})
                     : absl::StrCat("drew ", steps, " steps in ", file))
            << "\n";
  return kExitDone;
}

absl::StatusOr<int> History(const CommandLine& line) {
  ASSIGN_OR_RETURN(const Record record, Record::OpenToRead({line.argument(0)}));
  if (line.Has("plot")) return Draw(record, line.Get("plot"), line.Has("json"));
  RETURN_IF_ERROR((line.Has("events") ? PrintEvents : PrintSteps)(record, line.Has("json")));
  if (!std::cout.flush()) return absl::UnavailableError("cannot write the output");
  return kExitDone;
}

}  // namespace

Verb HistoryVerb() {
  return {
      {.command = "lockstep history",
       .summary = "Prints every step of a run, also while it is live.",
       .arguments = {"DIR"},
       .flags = {{"json", "", "one JSON object a line"},
                 {"events", "", "joins, losses, recoveries and checkpoints, in place of steps"},
                 {"plot", "FILE.svg", "draw the loss, the scale with its skips, and the norm"}}},
      History};
}

}  // namespace lockstep
