// lockstep export
#include <algorithm>
#include <iostream>

#include "absl/strings/ascii.h"
#include "base/command_line.h"
#include "base/error.h"
#include "base/exit_code.h"
#include "base/status_macros.h"
#include "cli/verbs/export_run.h"
#include "cli/verbs/verbs.h"

namespace lockstep {
namespace {

absl::StatusOr<int> Export(const CommandLine& line) {
  const auto* type = std::ranges::find(
      kExportTypes, absl::AsciiStrToLower(line.Get("dtype", "fp32")), &ExportType::flag);
  if (type == std::end(kExportTypes))
    return BadInput("--dtype is ", line.Get("dtype"), ". Use fp32, fp16 or bf16.");
  ExportOptions options = {*type};
  ASSIGN_OR_RETURN(options.file_bytes, line.GetSize("file-size", options.file_bytes));
  const std::filesystem::path out = line.argument(1);
  ASSIGN_OR_RETURN(const bool holds_model, HoldsModel(out));
  if (holds_model && !line.Has("force"))
    return BadInput(out.string(),
                    ": already holds a model. Name another folder, or replace it with --force.");
  ASSIGN_OR_RETURN(const int64_t step, ExportModel(line.argument(0), out, options));
  std::cout << "exported step " << step << " to " << out.string() << " in " << type->flag << "\n";
  return kExitDone;
}

}  // namespace

Verb ExportVerb() {
  return {{.command = "lockstep export",
           .summary = "Writes a run's newest whole checkpoint as a Hugging Face folder.",
           .arguments = {"DIR", "OUT"},
           .flags = {{"dtype", "TYPE", "fp32 (the default), fp16 or bf16"},
                     {"file-size", "SIZE", "past this, the weights go in several files (5GB)"},
                     {"force", "", "replace a model that OUT already holds"}}},
          Export};
}

}  // namespace lockstep
