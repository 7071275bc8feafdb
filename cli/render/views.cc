#include "cli/render/views.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <optional>

#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "absl/time/time.h"
#include "base/text.h"
#include "coordinator/core/decide.h"
#include "coordinator/core/endings.h"
#include "coordinator/core/names.h"
#include "coordinator/core/rows.h"

namespace lockstep {
namespace {

constexpr size_t kRanksShown = 8;
constexpr int kSkipsWorthExplaining = 3;  // Fewer in a row are normal while a loss scale settles.
constexpr double kSuspectSilenceSeconds = 3;  // Heartbeats come at least every second.

bool IsMissing(const v1::RankStatus& rank) {
  return !rank.connected() || rank.silent_seconds() > kSuspectSilenceSeconds;
}

int WorkersMissing(const v1::RunStatus& status) {
  if (status.state() >= v1::STATE_DONE) return 0;
  if (status.ranks().empty())
    return std::max(0, status.workers_needed() - status.workers_connected());
  return static_cast<int>(std::ranges::count_if(status.ranks(), IsMissing));
}

bool IsExternal(const v1::RunStatus& status) { return status.workload() == v1::WORKLOAD_EXTERNAL; }

// Returns what the operator of an external run should do, if that is not as for any run.
std::optional<std::string> ExternalAdvice(const v1::RunStatus& status) {
  switch (status.state()) {
    case v1::STATE_WAITING:
      if (!status.ranks().empty()) return std::nullopt;
      return "Start the training program's ranks, or see why they have not reached the scaler.";
    case v1::STATE_PAUSED:
      return "Run `lockstep resume` to go on.";
    case v1::STATE_DONE:
    case v1::STATE_STOPPED:
    case v1::STATE_NOT_RUNNING:
      return "To go on, start the training program again from its checkpoint.";
    case v1::STATE_DIVERGED:
      return absl::StrCat("Run `lockstep explain ", status.head().decision().step(),
                          "`. To go on, start the program from an earlier checkpoint.");
    default:
      return std::nullopt;
  }
}

// Returns what the operator should do next.
std::string Advice(const v1::RunStatus& status) {
  if (IsExternal(status)) {
    if (std::optional<std::string> advice = ExternalAdvice(status)) return *std::move(advice);
  }
  if (status.undecided()) return "Do as the guard says above.";
  if (status.interventions() > 0 && status.state() >= v1::STATE_DONE &&
      status.state() != v1::STATE_DIVERGED)
    return "Start the run again, and the recorded changes take effect.";
  if (!status.partition().empty())
    return "Mend the network between those hosts, or start workers on another host to take over.";
  if (status.state() != v1::STATE_BLOCKED && status.state() != v1::STATE_PAUSED &&
      WorkersMissing(status) > 0) {
    return status.ranks().empty()
               ? absl::StrCat("Start ", WorkersMissing(status),
                              " more of lockstep-worker, or see why their pods are not running.")
               : "Look at the missing ranks' hosts. They are given up after "
                 "faults.heartbeat_timeout.";
  }
  switch (status.state()) {
    case v1::STATE_PAUSED:
      return "Run `lockstep resume` to go on, or `lockstep stop`.";
    case v1::STATE_BLOCKED:
      return "Free some space on the run folder's disk. The run then goes on by itself.";
    case v1::STATE_DONE:
      if (HasWarning(status.detail())) return "Heed the warning above before you export the model.";
      return "Run `lockstep export` for the model, or raise `steps` and start the run again.";
    case v1::STATE_STOPPED:
    case v1::STATE_NOT_RUNNING:
      return "Start the run again with the same run folder, and it resumes.";
    case v1::STATE_DIVERGED:
      return absl::StrCat("Run `lockstep explain ", status.head().decision().step(),
                          "`. To go on, use `lockstep rollback` and start the run again.");
    case v1::STATE_FAILED:
      return "Cure the cause above, and start the run again.";
    case v1::STATE_TRAINING:
      break;
    default:
      return "Wait: the run goes on by itself.";
  }
  const v1::Decision& last = status.head().decision();
  const int64_t skips = last.step() - status.totals().applied_step();
  if (skips >= kSkipsWorthExplaining) {
    return absl::StrCat("The last ", skips, " steps were skipped. Run `lockstep explain ",
                        last.step(), "`.");
  }
  const int lacking = status.workers_needed() - status.workers_connected();
  if (status.data() == status.full_data() || lacking <= 0) return "Nothing.";
  return absl::StrCat("Start ", lacking, " more of lockstep-worker, and the run grows back.");
}

double SecondsOf(const v1::Totals& totals, v1::TimeUse use) {
  return totals.seconds().contains(use) ? totals.seconds().at(use) : 0;
}

double AllSeconds(const v1::Totals& totals) {
  double all = 0;
  for (const auto& [use, seconds] : totals.seconds()) all += seconds;
  return all;
}

// Returns text such as "98.1% training, 1.9% waiting, of 1h2m3s".
std::string DescribeTime(const v1::Totals& totals) {
  const double all = AllSeconds(totals);
  std::string text;
  for (int number = 0; number <= v1::TimeUse_MAX; ++number) {
    const auto use = static_cast<v1::TimeUse>(number);
    const double percent = 100 * SecondsOf(totals, use) / all;
    if (use == v1::TIME_USE_TRAINING || percent >= 0.05)
      absl::StrAppendFormat(&text, "%.1f%% %s, ", percent, NameOf(use));
  }
  return absl::StrCat(text, "of ", absl::FormatDuration(absl::Seconds(std::ceil(all))));
}

double SecondsSince(const v1::RunStatus& status, int64_t unix_micros) {
  return std::max<int64_t>(status.unix_micros() - unix_micros, 0) / 1e6;
}

// Returns text such as "step 7, 1m5s ago". FormatDuration() writes no unit for zero, so this adds
// it.
std::string StepAndAge(const v1::RunStatus& status, int64_t step, int64_t unix_micros) {
  if (unix_micros == 0) return "none";
  return absl::StrCat(
      "step ", step, ", ",
      absl::FormatDuration(absl::Seconds(static_cast<int64_t>(SecondsSince(status, unix_micros)))),
      unix_micros > status.unix_micros() - 1'000'000 ? "s ago" : " ago");
}

// If there are too many ranks to show, those that need attention come first: missing ranks, then
// those that the step is waiting for, then the slowest.
std::string RankLines(const v1::RunStatus& status) {
  std::vector<v1::RankStatus> ranks(status.ranks().begin(), status.ranks().end());
  if (ranks.size() > kRanksShown) {
    std::ranges::stable_sort(ranks, std::greater(), [](const v1::RankStatus& rank) {
      return std::tuple(IsMissing(rank), rank.awaited(), rank.compute_seconds());
    });
  }
  std::string lines;
  for (const v1::RankStatus& rank : std::span(ranks).first(std::min(kRanksShown, ranks.size()))) {
    absl::StrAppendFormat(
        &lines, "  rank %-7d pid %d on %s: %s%s at step %d, %.3g s of compute%s\n", rank.rank(),
        rank.pid(), DescribePlace(rank.host(), rank.node()),
        IsMissing(rank) ? absl::StrFormat("MISSING for %.0fs, last seen ", rank.silent_seconds())
                        : "",
        NameOf(rank.progress().phase()), rank.progress().step(), rank.compute_seconds(),
        rank.awaited() ? ", awaited" : "");
  }
  if (ranks.size() > kRanksShown)
    absl::StrAppend(&lines, "  and ", ranks.size() - kRanksShown, " more, which --json lists\n");
  return lines;
}

// Returns text such as "coordinator 0.2.0, 1 rank 0.2.0, 3 ranks 1ade06b", or nothing if all agree.
std::string DescribeReleases(const v1::RunStatus& status) {
  std::map<std::string, int> ranks_of_release;
  for (const v1::RankStatus& rank : status.ranks()) ++ranks_of_release[rank.release()];
  if (ranks_of_release.size() == ranks_of_release.count(status.release())) return "";
  std::string text = "coordinator " + status.release();
  for (const auto& [release, ranks] : ranks_of_release)
    absl::StrAppend(&text, ", ", ranks, ranks == 1 ? " rank " : " ranks ", release);
  return text;
}

std::string DescribeScale(const v1::RunStatus& status) {
  constexpr double kBeyondFp16 = 64;  // In the other precisions, neither figure is of any concern.
  std::string text = absl::StrFormat("%.10g", status.head().scaler().scale());
  const v1::Readings& readings = status.readings();
  if (readings.has_underflow_ratio() && readings.headroom_bits() < kBeyondFp16) {
    absl::StrAppendFormat(&text, "; at the last probe, %.1f bits of headroom and %.2f%% underflow",
                          readings.headroom_bits(), 100 * readings.underflow_ratio());
  }
  return text;
}

// Returns text such as "13 suspicious, 1 glitch, 12 data", or nothing if all has been well.
std::string DescribeGuard(const v1::RunStatus& status) {
  const v1::Totals& totals = status.totals();
  std::vector<std::string> parts;
  const auto add = [&](int64_t count, std::string_view what) {
    if (count > 0) parts.push_back(absl::StrCat(count, " ", what));
  };
  add(totals.suspicious(), "suspicious");
  for (int number = 1; number <= v1::Diagnosis_MAX; ++number) {
    if (totals.diagnoses().contains(number))
      add(totals.diagnoses().at(number), NameOf(static_cast<v1::Diagnosis>(number)));
  }
  add(CountOf(v1::Event::KIND_ROLLBACK, totals), "rolled back");
  if (status.diagnosing() > 0)
    parts.push_back(absl::StrCat("computing step ", status.diagnosing(), " again"));
  return absl::StrJoin(parts, ", ");
}

Json TextOrNull(const std::string& text) { return text.empty() ? Json() : Json(text); }

}  // namespace

Json ToJson(const google::protobuf::RepeatedPtrField<v1::SourceValidation>& sources) {
  Json all = Json::array();
  for (const v1::SourceValidation& source : sources)
    all.push_back({{"name", source.name()}, {"loss", source.loss()}, {"tokens", source.tokens()}});
  return all;
}

Json ToJson(const v1::StepRecord& step) {
  const v1::Decision& decision = step.decision();
  Json row = {{"step", decision.step()},
              {"applied", decision.apply()},
              {"loss", step.loss()},
              {"grad_norm", decision.apply() ? Json(step.grad_norm()) : Json()},
              {"clip_coefficient", decision.apply() ? Json(decision.clip_coefficient()) : Json()},
              {"loss_scale", decision.loss_scale()},
              {"learning_rate", decision.learning_rate()},
              {"seconds", step.seconds()},
              {"batch", BatchOf(step)},
              {"update_norm", step.has_update_norm() ? Json(step.update_norm()) : Json()}};
  if (step.retries() > 0) row["retries"] = step.retries();
  if (step.suspicious()) row["suspicious"] = true;
  if (step.diagnosis() != v1::DIAGNOSIS_NONE) row["diagnosis"] = NameOf(step.diagnosis());
  if (step.data() > 0) row["data"] = step.data();
  if (step.has_validation_loss()) row["validation_loss"] = step.validation_loss();
  if (!step.validation_sources().empty())
    row["validation_sources"] = ToJson(step.validation_sources());
  if (decision.apply()) return row;
  row["reason"] = NameOf(decision.reason());
  row["origins"] = Json::array();
  for (const v1::Origin& origin : step.origins())
    row["origins"].push_back({{"rank", origin.rank()}, {"tensor", origin.tensor()}});
  return row;
}

std::string DescribeMarks(const v1::StepRecord& step) {
  std::vector<std::string> marks;
  if (step.suspicious()) marks.emplace_back("suspicious");
  if (step.diagnosis() != v1::DIAGNOSIS_NONE)
    marks.push_back("diagnosis " + NameOf(step.diagnosis()));
  if (step.retries() > 0)
    marks.push_back(absl::StrCat(step.retries(), step.retries() == 1 ? " retry" : " retries"));
  return absl::StrJoin(marks, ", ");
}

Json ToJson(const v1::RunStatus& status) {
  const v1::Readings& readings = status.readings();
  const v1::Totals& totals = status.totals();
  const auto step_and_age = [&](int64_t step, int64_t unix_micros) {
    return unix_micros == 0
               ? Json()
               : Json{{"step", step}, {"age_seconds", SecondsSince(status, unix_micros)}};
  };
  Json ranks = Json::array();
  for (const v1::RankStatus& rank : status.ranks()) {
    ranks.push_back({{"rank", rank.rank()},
                     {"host", rank.host()},
                     {"node", TextOrNull(rank.node())},
                     {"release", TextOrNull(rank.release())},
                     {"pid", rank.pid()},
                     {"missing", IsMissing(rank)},
                     {"awaited", rank.awaited()},
                     {"phase", NameOf(rank.progress().phase())},
                     {"step", rank.progress().step()},
                     {"silent_seconds", rank.silent_seconds()},
                     {"compute_seconds", rank.compute_seconds()}});
  }
  Json time = Json::object();
  for (int use = 0; use <= v1::TimeUse_MAX; ++use)
    time[NameOf(static_cast<v1::TimeUse>(use))] = SecondsOf(totals, static_cast<v1::TimeUse>(use));
  Json validation;
  if (status.has_validation())
    validation = {{"step", status.validation().step()}, {"loss", status.validation().loss()}};
  if (!status.validation().sources().empty())
    validation["sources"] = ToJson(status.validation().sources());
  const double all = AllSeconds(totals);
  const v1::Decision& last = status.head().decision();
  return {
      {"run_id", status.run_id()},
      {"workload", IsExternal(status) ? "external" : "native"},
      {"state", NameOf(status.state())},
      {"detail", status.detail()},
      {"step", last.step()},
      {"steps", status.steps()},
      {"skipped", last.step() - last.adam_count()},
      {"loss", last.step() > 0 ? Json(status.head().loss()) : Json()},
      {"loss_scale", status.head().scaler().scale()},
      {"last_applied", step_and_age(totals.applied_step(), totals.applied_unix_micros())},
      {"last_checkpoint", step_and_age(totals.checkpoint_step(), totals.checkpoint_unix_micros())},
      {"validation", std::move(validation)},
      {"generation", status.generation()},
      {"time_seconds", std::move(time)},
      {"training_share", all > 0 ? Json(SecondsOf(totals, v1::TIME_USE_TRAINING) / all) : Json()},
      {"data", status.data()},
      {"workers_needed", status.workers_needed()},
      {"workers_connected", status.workers_connected()},
      {"workers_missing", WorkersMissing(status)},
      {"release", TextOrNull(status.release())},
      {"split_groups", TextOrNull(status.split_groups())},
      {"suspicious", totals.suspicious()},
      {"rollbacks", CountOf(v1::Event::KIND_ROLLBACK, totals)},
      {"changes_waiting", status.interventions()},
      {"gradient_underflow_ratio",
       readings.has_underflow_ratio() ? Json(readings.underflow_ratio()) : Json()},
      {"overflow_headroom_bits",
       readings.has_headroom_bits() ? Json(readings.headroom_bits()) : Json()},
      {"ranks", std::move(ranks)},
      {"next", Advice(status)}};
}

std::string ToText(const v1::RunStatus& status) {
  const v1::StepRecord& head = status.head();
  const v1::Totals& totals = status.totals();
  std::string text;
  const auto line = [&](std::string_view label, std::string_view value) {
    absl::StrAppendFormat(&text, "%-14s %s\n", label, Printable(value));
  };
  line("run " + status.run_id(),
       NameOf(status.state()) + (status.state() == v1::STATE_CATCHING_UP
                                     ? absl::StrCat(": redoing step ", status.position() + 1)
                                     : ""));
  if (!status.detail().empty()) line("", status.detail());
  const bool open_ended = IsExternal(status) && status.steps() == 0;
  line("step", absl::StrFormat("%d%s, %d skipped", head.decision().step(),
                               open_ended ? "" : absl::StrCat(" of ", status.steps()),
                               head.decision().step() - head.decision().adam_count()));
  line("last applied", StepAndAge(status, totals.applied_step(), totals.applied_unix_micros()));
  if (head.decision().step() > 0) line("loss", absl::StrFormat("%.4f", head.loss()));
  if (status.has_validation())
    line("validation", absl::StrFormat("%.4f, after step %d", status.validation().loss(),
                                       status.validation().step()));
  for (const v1::SourceValidation& source : status.validation().sources())
    line("", absl::StrFormat("%.4f on %s", source.loss(), source.name()));
  line("loss scale", DescribeScale(status));
  if (const std::string guard = DescribeGuard(status); !guard.empty()) line("guard", guard);
  if (status.interventions() > 0)
    line("changes", absl::StrCat(status.interventions(), " yet to take effect"));
  if (head.decision().reason() != v1::SKIP_REASON_NONE) line("last skip", DescribeSkip(head));
  if (!IsExternal(status)) {
    line("checkpoint",
         StepAndAge(status, totals.checkpoint_step(), totals.checkpoint_unix_micros()) +
             (status.checkpoint_under_way() ? ", and one is under way" : ""));
  }
  if (AllSeconds(totals) > 0) line("time", DescribeTime(totals));
  if (status.data() < status.full_data())
    line("replicas", absl::StrCat("shrunk to ", status.data(), " of ", status.full_data()));
  if (status.state() < v1::STATE_DONE) {
    line("workers",
         absl::StrCat(status.workers_connected(), " connected, ", status.workers_needed(),
                      " needed, ", WorkersMissing(status), " missing"));
    text += RankLines(status);
  }
  if (const std::string releases = DescribeReleases(status); !releases.empty())
    line("releases", releases);
  if (!status.split_groups().empty()) line("warning", status.split_groups());
  line("what to do", Advice(status));
  return text;
}

}  // namespace lockstep
