#include "cli/launcher/tokenize.h"

#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <cstdlib>

#include "absl/strings/str_format.h"
#include "base/error.h"
#include "base/exit_code.h"
#include "base/json.h"
#include "base/log.h"
#include "base/random.h"
#include "base/status_macros.h"
#include "data/token_files.h"
#include "job/job_paths.h"
#include "job/resolve.h"
#include "storage/file.h"

namespace lockstep {
namespace {

namespace fs = std::filesystem;

constexpr char kProgram[] =
#include "prepare/prepare.inc"
    ;
constexpr int kCannotRun = 127;

std::string FindPython() {
  if (const char* chosen = std::getenv("LOCKSTEP_PYTHON"); chosen != nullptr && *chosen != '\0')
    return chosen;
  std::error_code ignored;
  const fs::path installed = fs::read_symlink("/proc/self/exe", ignored).parent_path() /
                             "../lib/lockstep/python/bin/python3";
  return fs::exists(installed, ignored) ? installed.string() : "python3";
}

// The same contents give the same name, so a run that is resumed finds its dataset.
absl::StatusOr<std::string> NameFor(const std::vector<std::string>& files) {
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
  if (const absl::Status created = CreateFolders(fs::path(prefix).parent_path()); !created.ok())
    return BadInput(created.message(), ". Name another folder.");
  // With -I, Python loads nothing from the current folder.
  std::vector<std::string> arguments = {FindPython(), "-I", "-B", "-c", kProgram, model, prefix};
  arguments.insert(arguments.end(), inputs.begin(), inputs.end());
  std::vector<char*> words(arguments.size() + 1);
  std::ranges::transform(arguments, words.begin(), [](std::string& word) { return word.data(); });

  const pid_t pid = fork();
  if (pid == 0) {
    prctl(PR_SET_PDEATHSIG, SIGTERM);
    dup2(STDERR_FILENO, STDOUT_FILENO);
    execvp(words[0], words.data());
    _exit(kCannotRun);
  }
  int status = 0;
  if (pid < 0 || waitpid(pid, &status, 0) < 0)
    return absl::ErrnoToStatus(errno, "cannot run " + arguments[0]);
  if (!WIFEXITED(status))
    return absl::UnavailableError(absl::StrCat("the tokenizer died of signal ", WTERMSIG(status)));
  if (WEXITSTATUS(status) != kCannotRun) return WEXITSTATUS(status);
  return BadInput("cannot run ", arguments[0],
                  ". Use the programs that ./dev install gives, or set LOCKSTEP_PYTHON to a Python "
                  "with the tokenizers library.");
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
      const auto end = std::find_if(next, paths.end(), has_tokens);
      const std::vector<std::string> texts(std::exchange(next, end), end);
      std::vector<std::string> all = texts;
      for (const fs::path& setting :
           {*tokenizer, model / "tokenizer_config.json", model / "config.json"}) {
        if (std::error_code ignored; fs::exists(setting, ignored)) all.push_back(setting);
      }
      ASSIGN_OR_RETURN(const std::string name, NameFor(all));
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
