#include "cli/verbs/choose_checkpoint.h"

#include <algorithm>
#include <ranges>

#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_join.h"
#include "base/error.h"
#include "base/log.h"
#include "base/status_macros.h"
#include "coordinator/core/health.h"
#include "coordinator/core/retention.h"
#include "job/external.h"

namespace lockstep {
namespace {

int64_t StepOf(const std::string& name) {
  return ParseCheckpointFolderName(name).value_or(CheckpointLabel()).step;
}

// In rising order, from names that come newest first.
std::vector<int64_t> StepsOf(const std::vector<std::string>& names) {
  std::vector<int64_t> steps(names.size());
  std::ranges::transform(std::views::reverse(names), steps.begin(), StepOf);
  return steps;
}

}  // namespace

absl::StatusOr<StepChoice> StepChoice::Parse(const std::string& text) {
  if (text.empty()) return StepChoice();
  if (absl::EqualsIgnoreCase(text, "best")) return StepChoice{kBest};
  if (int64_t step = 0; absl::SimpleAtoi(text, &step) && step >= 0) return StepChoice{kStep, step};
  return BadInput("--step is \"", text, "\". Give a checkpoint's step, or best.");
}

absl::StatusOr<std::vector<std::string>> ChooseAmong(std::vector<std::string> names,
                                                     StepChoice choice, const std::string& where,
                                                     const Record* record) {
  constexpr size_t kMostListed = 20;
  if (names.empty()) {
    return BadInput(
        where, ": has no checkpoint. One is written every checkpoint.every_steps, and at the end.");
  }
  if (choice.kind == StepChoice::kNewest) return names;
  const std::vector<int64_t> steps = StepsOf(names);
  if (choice.kind == StepChoice::kBest) {
    if (record == nullptr)
      return BadInput(where, ": has no record of validation losses. Name the run folder instead.");
    ASSIGN_OR_RETURN(const std::vector<int64_t> ranked, RankByValidation(steps, record->reader()));
    if (ranked.empty()) {
      return BadInput(where,
                      ": has no checkpoint with a validation loss. Name a step, or train with "
                      "data.validation and checkpoint.keep_best.");
    }
    choice.step = ranked.front();
  }
  const auto found = std::ranges::find(names, choice.step, StepOf);
  if (found != names.end()) return std::vector{*found};
  return BadInput(where, ": has no checkpoint of step ", choice.step,
                  ". Use one that it has: ", steps.size() > kMostListed ? "..., " : "",
                  absl::StrJoin(std::span(steps).last(std::min(kMostListed, steps.size())), ", "),
                  ".");
}

absl::StatusOr<std::vector<std::string>> ChooseInRun(const RunFolder& run, StepChoice choice) {
  ASSIGN_OR_RETURN(const Record record, Record::OpenToRead(run));
  ASSIGN_OR_RETURN(const Record::Header header, record.ReadHeader());
  if (IsExternal(header.job.spec())) {
    return NotForExternal(run.path.string() + ": `lockstep export`, `fork` or `eval`",
                          "Use its own checkpoints. With a new run folder, one begins a new run.");
  }
  std::vector<std::string> names;
  for (const v1::Checkpoint& one : std::views::reverse(header.checkpoints.checkpoints()))
    names.push_back(one.name());
  return ChooseAmong(std::move(names), choice, run.path, &record);
}

absl::Status WarnIfUnhealthy(const RunFolder& run, int64_t step) {
  ASSIGN_OR_RETURN(const Record record, Record::OpenToRead(run));
  ASSIGN_OR_RETURN(const bool healthy, IsHealthy(step, record.reader()));
  if (healthy) return absl::OkStatus();
  ASSIGN_OR_RETURN(const std::vector<std::string> names, ChooseInRun(run, {}));
  ASSIGN_OR_RETURN(const std::optional<int64_t> other,
                   NewestHealthy(StepsOf(names), record.reader()));
  Log(absl::StrCat("warning: the checkpoint of step ", step,
                   " is unhealthy: around it, the loss is not finite, or the loss or the update is "
                   "far above the usual. ",
                   other ? absl::StrCat("The newest healthy one is --step ", *other, ".")
                         : "The run has no healthy one."));
  return absl::OkStatus();
}

}  // namespace lockstep
