// lockstep history
#include <iostream>

#include "absl/strings/str_format.h"
#include "base/exit_code.h"
#include "base/status_macros.h"
#include "cli/verbs.h"
#include "coordinator/decide.h"
#include "coordinator/record.h"
#include "nlohmann/json.hpp"

namespace lockstep {
namespace {

// The library writes a number that is not finite as null.
void PrintJson(const v1::StepRecord& step) {
  using Json = nlohmann::ordered_json;
  const v1::Decision& decision = step.decision();
  Json row = {{"step", decision.step()},
              {"applied", decision.apply()},
              {"loss", step.loss()},
              {"grad_norm", decision.apply() ? Json(step.grad_norm()) : Json()},
              {"clip_coefficient", decision.apply() ? Json(decision.clip_coefficient()) : Json()},
              {"loss_scale", decision.loss_scale()},
              {"learning_rate", decision.learning_rate()},
              {"seconds", step.seconds()}};
  if (!decision.apply()) {
    row["reason"] = NameOf(decision.reason());
    row["origins"] = Json::array();
    for (const v1::Origin& origin : step.origins())
      row["origins"].push_back({{"rank", origin.rank()}, {"tensor", origin.tensor()}});
  }
  std::cout << row << "\n";
}

void PrintRow(const v1::StepRecord& step) {
  const v1::Decision& decision = step.decision();
  const auto if_applied = [&](double value) {
    return decision.apply() ? absl::StrFormat("%.4g", value) : "-";
  };
  std::cout << absl::StrFormat("%8d %9.4f %10s %8s %11.10g %10.3e %8.3f%s\n", decision.step(),
                               step.loss(), if_applied(step.grad_norm()),
                               if_applied(decision.clip_coefficient()), decision.loss_scale(),
                               decision.learning_rate(), step.seconds(),
                               decision.apply() ? "" : "  skipped: " + DescribeSkip(step));
}

absl::StatusOr<int> History(const CommandLine& line) {
  ASSIGN_OR_RETURN(const Record record, Record::OpenToRead({line.argument(0)}));
  if (!line.Has("json")) {
    std::cout << absl::StrFormat("%8s %9s %10s %8s %11s %10s %8s\n", "step", "loss", "grad norm",
                                 "clip", "loss scale", "lr", "seconds");
  }
  RETURN_IF_ERROR(record.ForEachStepAfter(0, line.Has("json") ? PrintJson : PrintRow));
  if (!std::cout.flush()) return absl::UnavailableError("cannot write the output");
  return kExitDone;
}

}  // namespace

Verb HistoryVerb() {
  return {{.command = "lockstep history",
           .summary = "Prints every step of a run, also while it is live.",
           .arguments = {"DIR"},
           .flags = {{"json", "", "one JSON object a line"}}},
          History};
}

}  // namespace lockstep
