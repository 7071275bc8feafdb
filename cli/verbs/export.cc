// lockstep export
#include <algorithm>
#include <iostream>

#include "absl/strings/ascii.h"
#include "base/command_line.h"
#include "base/error.h"
#include "base/exit_code.h"
#include "base/status_macros.h"
#include "base/text.h"
#include "cli/verbs/export_run.h"
#include "cli/verbs/verbs.h"
#include "storage/address.h"

namespace lockstep {
namespace {

struct ExportFlags {
  std::string dir, out, step;
  std::string dtype = "fp32";
  int64_t file_bytes = ExportOptions().file_bytes;
  bool force = false;
  bool adapter = false;
};

}  // namespace

absl::StatusOr<int> ExportVerb(CommandLine& line) {
  ExportFlags flags;
  line.AddArgument("DIR", &flags.dir);
  line.AddArgument("OUT", &flags.out);
  line.AddText("step", "N|best", &flags.step,
               "that checkpoint, or the one with the lowest validation loss (the newest)");
  line.AddText("dtype", "TYPE", &flags.dtype, "fp32 (the default), fp16 or bf16");
  line.AddSize("file-size", &flags.file_bytes, "past this, the weights go in several files (5GB)");
  line.AddSwitch("adapter", &flags.adapter,
                 "write a LoRA run's adapter for peft, without merging it");
  line.AddSwitch("force", &flags.force, "replace a model or an adapter that OUT already holds");
  RETURN_IF_ERROR(line.Parse());

  const auto* type =
      std::ranges::find(kExportTypes, absl::AsciiStrToLower(flags.dtype), &ExportType::flag);
  if (type == std::end(kExportTypes))
    return BadInput("--dtype is ", flags.dtype, ". Use fp32, fp16 or bf16.");
  ASSIGN_OR_RETURN(const StepChoice choice, StepChoice::Parse(flags.step));
  ExportOptions options = {*type};
  options.file_bytes = flags.file_bytes;
  options.adapter = flags.adapter;
  const std::filesystem::path out = flags.out;
  if (HasUrlScheme(flags.out))
    return BadInput("OUT is ", flags.out,
                    ". Name a folder on this host, and upload it from there.");
  ASSIGN_OR_RETURN(const bool holds_model, HoldsModel(out));
  ASSIGN_OR_RETURN(const bool holds_adapter, HoldsAdapter(out));
  // No adapter is written beside a model, and the export itself says why.
  const bool replaces = holds_model ? !flags.adapter : holds_adapter;
  if (replaces && !flags.force)
    return BadInput(out.string(), ": already holds ", holds_model ? "a model" : "an adapter",
                    ". Name another folder, or replace it with --force.");
  ASSIGN_OR_RETURN(const int64_t step, ExportModel(flags.dir, out, options, choice));
  std::cout << "exported " << (flags.adapter ? "the adapter of " : "") << "step " << step << " to "
            << Printable(out.native()) << " in " << type->flag << "\n";
  return kExitDone;
}

}  // namespace lockstep
