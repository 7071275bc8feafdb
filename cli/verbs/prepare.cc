// lockstep prepare
#include "base/command_line.h"
#include "base/error.h"
#include "cli/launcher/tokenize.h"
#include "cli/verbs/verbs.h"
#include "data/token_files.h"

namespace lockstep {
namespace {

absl::StatusOr<int> Prepare(const CommandLine& line) {
  std::filesystem::path prefix = line.Get("out");
  if (TokenFileOf(prefix)) prefix.replace_extension();
  if (!prefix.has_filename())
    return BadInput("--out is ", line.Get("out"),
                    ", a folder. Add a name for the dataset's files.");
  if (std::error_code ignored;
      !line.Has("force") && std::filesystem::exists(prefix.string() + ".bin", ignored))
    return BadInput(prefix.string(),
                    ".bin: already exists. Change --out, or replace it with --force.");
  return Tokenize(line.Get("model"), prefix, line.arguments());
}

}  // namespace

Verb PrepareVerb() {
  return {{.command = "lockstep prepare",
           .summary = "Turns text and JSONL, plain or gzipped, into a dataset of a model's tokens.",
           .arguments = {"FILE..."},
           .flags = {{"model", "DIR", "the folder with the tokenizer.json", /*required=*/true},
                     {"out", "PREFIX", "writes PREFIX.bin, .idx, and .mask if there are prompts",
                      /*required=*/true},
                     {"force", "", "replace a dataset that is there"}}},
          Prepare};
}

}  // namespace lockstep
