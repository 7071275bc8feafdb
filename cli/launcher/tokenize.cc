#include "cli/launcher/tokenize.h"

#include <unistd.h>

#include <algorithm>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_format.h"
#include "base/error.h"
#include "base/exit_code.h"
#include "base/json.h"
#include "base/log.h"
#include "base/random.h"
#include "base/status_macros.h"
#include "cli/launcher/python.h"
#include "data/token_files.h"
#include "job/job_paths.h"
#include "job/resolve.h"
#include "storage/file.h"

namespace lockstep {
namespace {

namespace fs = std::filesystem;

// Names a dataset by the contents of its sources, so that a resumed run finds the one it had.
absl::StatusOr<std::string> DatasetName(const std::vector<std::string>& files) {
  RandomKey key(0);
  for (const std::string& path : files) {
    ASSIGN_OR_RETURN(const InputFile file, InputFile::Open(path));
    ASSIGN_OR_RETURN(const uint32_t crc32c, Crc32cOf(file));
    key = key.For(file.size()).For(crc32c).For(file.path().extension().native());
  }
  return absl::StrFormat("%016x", key.Bits(0));
}

}  // namespace

absl::StatusOr<int> Tokenize(const fs::path& model, const std::string& prefix,
                             const std::vector<std::string>& inputs) {
  for (const std::string& input : inputs) RETURN_IF_ERROR(InputFile::Open(input).status());
  std::error_code ignored;
  std::vector<fs::path> new_folders;  // The innermost is first.
  for (fs::path folder = fs::path(prefix).parent_path();
       folder.has_relative_path() && !fs::exists(fs::symlink_status(folder, ignored));
       folder = folder.parent_path())
    new_folders.push_back(folder);
  // Only those that are still empty go.
  const absl::Cleanup remove_unused = [&] {
    for (const fs::path& folder : new_folders) rmdir(folder.c_str());
  };
  if (const absl::Status created = CreateFolders(fs::path(prefix).parent_path()); !created.ok())
    return BadInput(created.message(), ". Name another folder.");
  std::vector<std::string> arguments = {model, prefix};
  arguments.insert(arguments.end(), inputs.begin(), inputs.end());
  return RunPythonModule("lockstep.prepare", arguments);
}

absl::StatusOr<int> TokenizeForJob(const fs::path& job_file, const fs::path& cache,
                                   std::vector<std::string>& overrides) {
  ASSIGN_OR_RETURN(const v1::ResolvedJob shape, ResolveShape(job_file, overrides));
  const fs::path model = shape.spec().model().from();
  const std::optional<fs::path> tokenizer = FindTokenizer(model);
  if (!tokenizer) return kExitDone;
  ASSIGN_OR_RETURN(const JobFile file, LoadJobFile(job_file, overrides));
  for (const std::string key : {"data.train", "data.validation"}) {
    ASSIGN_OR_RETURN(const std::vector<std::string> paths,
                     ListDataFiles(file, key,
                                   key == "data.train" ? file.spec.data().train()
                                                       : file.spec.data().validation()));
    const auto has_tokens = [](const std::string& path) { return TokenFileOf(path).has_value(); };
    if (std::ranges::all_of(paths, has_tokens)) continue;
    nlohmann::json datasets = nlohmann::json::array();
    for (auto next = paths.begin(); next != paths.end();) {
      if (has_tokens(*next)) {
        datasets.push_back(*next++);
        continue;
      }
      // Text files that follow each other become one dataset, which keeps the order of the data.
      const auto end = std::find_if(next, paths.end(), has_tokens);
      const std::vector<std::string> texts(std::exchange(next, end), end);
      std::vector<std::string> sources = texts;
      for (const fs::path& setting :
           {*tokenizer, model / "tokenizer_config.json", model / "config.json"}) {
        if (std::error_code ignored; fs::exists(setting, ignored)) sources.push_back(setting);
      }
      ASSIGN_OR_RETURN(const std::string name, DatasetName(sources));
      const std::string prefix = fs::absolute(cache) / name;
      if (std::error_code ignored; !fs::exists(prefix + ".bin", ignored)) {
        ASSIGN_OR_RETURN(const int code, Tokenize(model, prefix, texts));
        if (code != kExitDone) return code;
      }
      datasets.push_back(prefix + ".bin");
    }
    overrides.push_back(key + "=" +
                        datasets.dump(-1, ' ', false, nlohmann::json::error_handler_t::replace));
  }
  return kExitDone;
}

}  // namespace lockstep
