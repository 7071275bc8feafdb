// `lockstep explain` shows why one step was applied or skipped, and which samples it had.
#include <cmath>
#include <iostream>

#include "absl/strings/numbers.h"
#include "absl/strings/str_format.h"
#include "base/command_line.h"
#include "base/error.h"
#include "base/exit_code.h"
#include "base/status_macros.h"
#include "base/text.h"
#include "cli/operator_client.h"
#include "cli/render/views.h"
#include "cli/verbs/verbs.h"
#include "coordinator/core/names.h"

namespace lockstep {
namespace {

constexpr int kRowsShown = 16;

std::string_view NanOrInf(const v1::Origin& origin) { return origin.nan() ? "nan" : "inf"; }

double ShareOfSquaredNorm(const v1::TensorNorm& part, const v1::StepRecord& step) {
  return step.grad_norm() > 0 ? part.squared_norm() / (step.grad_norm() * step.grad_norm()) : 0;
}

std::string_view Meaning(v1::SkipReason reason) {
  switch (reason) {
    case v1::SKIP_REASON_NONFINITE_LOSS:
      return "The forward pass overflowed, which no loss scale cures. In fp16, try bf16.";
    case v1::SKIP_REASON_GRADIENT_OVERFLOW:
      return "A rank's own gradient was not finite. In fp16, a few of these are how the scale "
             "finds its level.";
    case v1::SKIP_REASON_REDUCTION_OVERFLOW:
      return "Each rank's gradient was finite, but their sum was not. Try gradient_dtype fp32.";
    default:
      return "The batch had no supervised token.";
  }
}

Json AsJson(const v1::Explanation& explanation) {
  const v1::StepRecord& step = explanation.step();
  Json all = ToJson(step);
  for (int i = 0; i < step.origins_size(); ++i)
    all["origins"][i]["value"] = NanOrInf(step.origins(i));
  all["next_loss_scale"] = step.scaler().scale();
  all["largest"] = all["samples"] = Json::array();
  for (const v1::TensorNorm& part : step.largest())
    all["largest"].push_back({{"tensor", part.tensor()},
                              {"norm", std::sqrt(part.squared_norm())},
                              {"share", ShareOfSquaredNorm(part, step)}});
  for (const v1::Sample& sample : explanation.samples()) {
    all["samples"].push_back({{"index", sample.index()},
                              {"data_rank", sample.data_rank()},
                              {"file", sample.file()},
                              {"first_token", sample.first_token()}});
  }
  return all;
}

// Prints at most kRowsShown rows. `total` may exceed rows.size(), since a reply has a limit too.
template <typename Rows, typename Format>
void PrintRows(std::string_view title, const Rows& rows, int total, Format format) {
  if (rows.empty()) return;
  std::cout << "\n" << title << "\n";
  for (int i = 0; i < std::min(rows.size(), kRowsShown); ++i)
    std::cout << "  " << Printable(format(rows[i])) << "\n";
  if (total > kRowsShown) std::cout << "  and " << total - kRowsShown << " more; see --json\n";
}

void Print(const v1::Explanation& explanation) {
  const v1::StepRecord& step = explanation.step();
  const v1::Decision& decision = step.decision();
  if (decision.apply()) {
    std::cout << absl::StrFormat(
        "Step %d was applied, with gradient norm %.4g, clip coefficient %.4g and learning rate "
        "%.3e.\n",
        decision.step(), step.grad_norm(), decision.clip_coefficient(), decision.learning_rate());
  } else {
    std::cout << absl::StrFormat("Step %d was skipped: %s.\n%s\n", decision.step(),
                                 NameOf(decision.reason()), Meaning(decision.reason()));
  }
  std::cout << absl::StrFormat(
      "Its loss was %.4f. It used a loss scale of %.10g, and left one of %.10g.\n", step.loss(),
      decision.loss_scale(), step.scaler().scale());
  PrintRows("Where bad values were first seen, from the output side:", step.origins(),
            step.origins_size(), [](const v1::Origin& origin) {
              return absl::StrFormat("rank %-4d %s in %s", origin.rank(), NanOrInf(origin),
                                     origin.tensor());
            });
  PrintRows("The largest shares of the squared norm:", step.largest(), step.largest_size(),
            [&](const v1::TensorNorm& part) {
              return absl::StrFormat("%5.1f%%  %s", 100 * ShareOfSquaredNorm(part, step),
                                     part.tensor());
            });
  PrintRows("The samples:", explanation.samples(), explanation.batch(),
            [](const v1::Sample& sample) {
              return absl::StrFormat("%-8d on data rank %d, from token %d of %s", sample.index(),
                                     sample.data_rank(), sample.first_token(), sample.file());
            });
}

struct ExplainFlags : OperatorFlags {
  std::string step;
};

}  // namespace

absl::StatusOr<int> ExplainVerb(CommandLine& line) {
  ExplainFlags flags;
  line.AddArgument("STEP", &flags.step);
  flags.AddTo(line);
  RETURN_IF_ERROR(line.Parse());

  int64_t step = 0;
  if (!absl::SimpleAtoi(flags.step, &step) || step < 1)
    return BadInput("STEP is \"", flags.step, "\". Give a step's number, from 1.");
  ASSIGN_OR_RETURN(const OperatorClient client, OperatorClient::Open(flags));
  ASSIGN_OR_RETURN(const v1::Explanation explanation, client.Explain(step));
  if (flags.json) {
    std::cout << AsJson(explanation) << "\n";
  } else {
    Print(explanation);
  }
  return kExitDone;
}

}  // namespace lockstep
