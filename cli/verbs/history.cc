// `lockstep history` prints, plots or follows the steps and events in a run's record.
#include <iostream>

#include "absl/strings/match.h"
#include "absl/strings/str_format.h"
#include "absl/time/clock.h"
#include "absl/time/time.h"
#include "base/command_line.h"
#include "base/error.h"
#include "base/exit_code.h"
#include "base/log.h"
#include "base/status_macros.h"
#include "base/text.h"
#include "cli/launcher/children.h"
#include "cli/launcher/python.h"
#include "cli/render/plot.h"
#include "cli/render/views.h"
#include "cli/verbs/step_follower.h"
#include "cli/verbs/verbs.h"
#include "coordinator/core/decide.h"
#include "coordinator/core/names.h"
#include "coordinator/record/record.h"
#include "coordinator/record/tally.h"
#include "storage/file.h"

namespace lockstep {
namespace {

constexpr absl::Duration kFollowInterval = absl::Milliseconds(500);

struct HistoryFlags {
  std::vector<std::string> run_dirs;
  bool json = false;
  bool events = false;
  bool follow = false;
  std::string plot;
  std::string tensorboard;
};

void PrintStepJson(const v1::StepRecord& step) { std::cout << ToJson(step) << "\n"; }

void PrintStepRow(const v1::StepRecord& step) {
  const v1::Decision& decision = step.decision();
  const std::string marks = DescribeMarks(step);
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
          (decision.apply() ? "" : "  skipped: " + DescribeSkip(step)) +
          (marks.empty() ? "" : "  (" + marks + ")"));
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
  if (event.source() != v1::SOURCE_UNKNOWN) row["source"] = NameOf(event.source());
  if (event.kind() == v1::Event::KIND_RESIZE) row["data"] = event.data();
  if (event.diagnosis() != v1::DIAGNOSIS_NONE) row["diagnosis"] = NameOf(event.diagnosis());
  if (event.kind() == v1::Event::KIND_ROLLBACK) row["last_superseded"] = event.last_superseded();
  if (event.has_passed_over())
    row["passed_over"] = {event.passed_over().first(), event.passed_over().last()};
  if (event.has_rank()) row["rank"] = event.rank();
  if (event.has_worker())
    row["worker"] = {{"host", event.worker().host()}, {"pid", event.worker().pid()}};
  std::cout << row << "\n";
}

void PrintEventRow(int64_t, const v1::Event& event) {
  std::cout << absl::StrFormat("%s %8d  %-18s %s\n", TimeOf(event), event.step(),
                               NameOf(event.kind()), Printable(event.message()));
}

void PrintHeading(const HistoryFlags& flags) {
  if (flags.json) return;
  std::cout << (flags.events ? absl::StrFormat("%-24s %8s  %s\n", "time", "step", "event")
                             : absl::StrFormat("%8s %9s %10s %8s %11s %10s %8s\n", "step", "loss",
                                               "grad norm", "clip", "loss scale", "lr", "seconds"));
}

absl::StatusOr<Record> OpenAndCheck(const RunFolder& folder) {
  const int64_t tally = ReadTally(folder);
  ASSIGN_OR_RETURN(Record record, Record::OpenToRead(folder));
  RETURN_IF_ERROR(record.Verify());
  ASSIGN_OR_RETURN(const v1::RunState state, record.ReadState());
  if (const std::string lost = DescribeLostSteps(folder, tally, state); !lost.empty()) Log(lost);
  return record;
}

absl::Status PrintAll(const RunFolder& folder, const HistoryFlags& flags) {
  ASSIGN_OR_RETURN(const Record record, OpenAndCheck(folder));
  PrintHeading(flags);
  if (flags.events) return record.ForEachEventAfter(0, flags.json ? PrintEventJson : PrintEventRow);
  return record.ForEachStepAfter(0, flags.json ? PrintStepJson : PrintStepRow);
}

// How much of a live run has been printed.
struct Printed {
  int64_t last_event = 0;
  StepFollower steps;
};

// Returns true if the run has ended. It opens the record anew, since a coordinator may replace it.
absl::StatusOr<bool> PrintNews(const RunFolder& folder, const HistoryFlags& flags,
                               Printed& printed) {
  ASSIGN_OR_RETURN(const Record record, Record::OpenToRead(folder));
  ASSIGN_OR_RETURN(const v1::RunState state, record.ReadState());
  if (flags.events) {
    const auto print = [&](int64_t id, const v1::Event& event) {
      printed.last_event = id;
      (flags.json ? PrintEventJson : PrintEventRow)(id, event);
    };
    RETURN_IF_ERROR(record.ForEachEventAfter(printed.last_event, print));
    return state.has_finish();
  }
  ASSIGN_OR_RETURN(const std::optional<int64_t> rewound_to, printed.steps.Rewind(record));
  if (rewound_to) {
    std::cout << (flags.json ? ToJsonLine({{"rewound_to", *rewound_to}})
                             : absl::StrCat("the run went back to just after step ", *rewound_to))
              << "\n";
  }
  RETURN_IF_ERROR(printed.steps.VisitNewSteps(record, state.has_finish(),
                                              flags.json ? PrintStepJson : PrintStepRow));
  return state.has_finish();
}

// Like `status --watch`, it outlasts a restart of the coordinator, and errors that may pass.
absl::Status Follow(const RunFolder& folder, const HistoryFlags& flags) {
  RETURN_IF_ERROR(OpenAndCheck(folder).status());
  PrintHeading(flags);
  Printed printed;
  for (absl::Status last_error;; absl::SleepFor(kFollowInterval)) {
    const absl::StatusOr<bool> ended = PrintNews(folder, flags, printed);
    if (ended.value_or(false) || !std::cout.flush()) return absl::OkStatus();
    if (!ended.ok() && ClassOf(ended.status()) != ErrorClass::kPassing) return ended.status();
    if (!ended.ok() && ended.status() != last_error) Log(ended.status().message());
    last_error = ended.status();
  }
}

absl::StatusOr<int> WritePlot(const std::vector<std::string>& run_dirs, const std::string& file,
                              bool json) {
  if (!absl::EndsWithIgnoreCase(file, ".svg"))
    return BadInput("--plot is ", file, ". Name a file that ends in .svg.");
  if (run_dirs.size() > Plot::kMostRuns)
    return BadInput(run_dirs.size(), " runs are named. Plot ", Plot::kMostRuns, " at most.");
  std::vector<Record> records;
  int64_t steps = 0;
  double clip_norm = 0;
  for (const std::string& run_dir : run_dirs) {
    ASSIGN_OR_RETURN(Record record, OpenAndCheck({run_dir}));
    ASSIGN_OR_RETURN(const Record::Header header, record.ReadHeader());
    steps = std::max(steps, header.state.head().decision().step());
    if (records.empty()) clip_norm = header.job.spec().optimizer().clip_norm();
    records.push_back(std::move(record));
  }
  Plot plot(steps, clip_norm);
  for (size_t i = 0; i < records.size(); ++i) {
    if (records.size() > 1) plot.BeginRun(run_dirs[i]);
    RETURN_IF_ERROR(
        records[i].ForEachStepAfter(0, [&](const v1::StepRecord& step) { plot.Add(step); }));
    RETURN_IF_ERROR(
        records[i].ForEachEventAfter(0, [&](int64_t, const v1::Event& event) { plot.Add(event); }));
  }
  if (const absl::Status written = WriteFileAtomically(file, plot.ToSvg()); !written.ok())
    return BadInput(written.message(), ". Change --plot.");
  std::cout << (json ? ToJsonLine({{"plot", file}, {"steps", steps}})
                     : absl::StrCat("drew ", steps, " steps in ", Printable(file)))
            << "\n";
  return kExitDone;
}

// The Python module runs `lockstep history --json` itself, so only this program reads the record.
absl::StatusOr<std::vector<std::string>> TensorBoardArguments(const RunFolder& folder,
                                                              const HistoryFlags& flags) {
  ASSIGN_OR_RETURN(const Record record, Record::OpenToRead(folder));
  RETURN_IF_ERROR(record.Verify());  // Before the module replaces the files that it wrote earlier.
  ASSIGN_OR_RETURN(const Record::Header header, record.ReadHeader());
  absl::Time start = absl::Now();
  RETURN_IF_ERROR(record.ForEachEventAfter(0, [&](int64_t id, const v1::Event& event) {
    if (id == 1) start = absl::FromUnixMicros(event.unix_micros());
  }));
  std::vector<std::string> arguments = {flags.tensorboard,
                                        absl::StrCat(absl::ToUnixSeconds(start)),
                                        absl::StrFormat("%.17g", header.job.batches_per_epoch()),
                                        ProgramFolder() / "lockstep",
                                        "history",
                                        "--json"};
  if (flags.follow) arguments.emplace_back("--follow");
  arguments.insert(arguments.end(), {"--", folder.path.string()});
  return arguments;
}

absl::Status CheckFlags(const HistoryFlags& flags) {
  if (!flags.plot.empty() && (flags.follow || !flags.tensorboard.empty()))
    return BadInput("--plot draws once. Leave out --follow and --tensorboard.");
  if (!flags.tensorboard.empty() && (flags.events || flags.json))
    return BadInput("--tensorboard writes the steps to files. Leave out --events and --json.");
  if (flags.plot.empty() && flags.run_dirs.size() > 1)
    return BadInput("unexpected argument ", flags.run_dirs[1], ". Only --plot takes several runs.");
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<int> HistoryVerb(CommandLine& line) {
  HistoryFlags flags;
  std::string first;
  line.AddArgument("DIR", &first);
  line.AddMoreArguments("OTHER", &flags.run_dirs);
  line.AddSwitch("json", &flags.json, "one JSON object a line");
  line.AddSwitch("events", &flags.events,
                 "joins, losses, recoveries and checkpoints, in place of steps");
  line.AddText("plot", "FILE.svg", &flags.plot,
               "draw the losses, the scale, the norm and the learning rate, of one run or several");
  line.AddText("tensorboard", "OUT", &flags.tensorboard,
               "write the steps to this folder, for TensorBoard");
  line.AddSwitch("follow", &flags.follow, "go on as the run does, until it ends");
  RETURN_IF_ERROR(line.Parse());
  flags.run_dirs.insert(flags.run_dirs.begin(), first);
  if (const absl::Status usable = CheckFlags(flags); !usable.ok())
    return WithUsage(usable, line.Help());

  if (!flags.plot.empty()) return WritePlot(flags.run_dirs, flags.plot, flags.json);
  const RunFolder folder = {first};
  if (!flags.tensorboard.empty()) {
    ASSIGN_OR_RETURN(const std::vector<std::string> arguments, TensorBoardArguments(folder, flags));
    return RunPythonModule("lockstep.tensorboard", arguments);
  }
  RETURN_IF_ERROR(flags.follow ? Follow(folder, flags) : PrintAll(folder, flags));
  return kExitDone;
}

}  // namespace lockstep
