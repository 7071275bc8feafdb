// `lockstep prepare` checks its flags, and leaves the tokenizing to python/lockstep/prepare.
#include "base/command_line.h"
#include "base/error.h"
#include "base/status_macros.h"
#include "cli/launcher/tokenize.h"
#include "cli/verbs/verbs.h"
#include "data/token_files.h"

namespace lockstep {
namespace {

struct PrepareFlags {
  std::vector<std::string> inputs;
  std::string model;
  std::string out;
  bool force = false;
};

}  // namespace

absl::StatusOr<int> PrepareVerb(CommandLine& line) {
  PrepareFlags flags;
  line.AddArguments("FILE", &flags.inputs);
  line.AddText("model", "DIR", &flags.model, "the folder with the tokenizer").Required();
  line.AddText("out", "PREFIX", &flags.out,
               "writes PREFIX.bin, .idx, .rows, .meta, and .mask if there are prompts")
      .Required();
  line.AddSwitch("force", &flags.force, "replace a dataset that is there");
  RETURN_IF_ERROR(line.Parse());

  std::filesystem::path prefix = flags.out;
  if (TokenFileOf(prefix)) prefix.replace_extension();
  if (!prefix.has_filename())
    return BadInput("--out is ", flags.out, ", a folder. Add a name for the dataset's files.");
  if (std::error_code ignored;
      !flags.force && std::filesystem::exists(prefix.string() + ".bin", ignored))
    return BadInput(prefix.string(),
                    ".bin: already exists. Change --out, or replace it with --force.");
  return Tokenize(flags.model, prefix, flags.inputs);
}

}  // namespace lockstep
