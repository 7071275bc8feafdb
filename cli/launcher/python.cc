#include "cli/launcher/python.h"

#include <fcntl.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <cstdlib>
#include <filesystem>

#include "absl/cleanup/cleanup.h"
#include "base/error.h"
#include "base/status_macros.h"
#include "cli/launcher/children.h"

namespace lockstep {
namespace {

namespace fs = std::filesystem;

constexpr int kCannotRun = 127;  // The exit code that a shell gives for a missing program.

std::string Variable(const char* name) {
  const char* value = std::getenv(name);
  return value == nullptr ? "" : value;
}

struct Interpreter {
  std::string program;
  // Where the Python that pip installed Lockstep for finds its libraries. Empty for any other.
  std::string pip_search_path;
};

Interpreter FindInterpreter() {
  if (std::string chosen = Variable("LOCKSTEP_PYTHON"); !chosen.empty()) return {chosen};
  // The commands that pip installs set these two, in python/lockstep/commands.py.
  if (std::string from_pip = Variable("LOCKSTEP_PIP_PYTHON"); !from_pip.empty())
    return {from_pip, Variable("LOCKSTEP_PIP_SEARCH_PATH")};
  std::error_code ignored;
  const fs::path installed = ProgramFolder() / "../lib/lockstep/python/bin/python3";
  return {fs::exists(installed, ignored) ? installed.string() : "python3"};
}

// Returns the folder that holds the package. tools/install.sh fills the first place, in an
// installation, a wheel, an image or the GPU check's bundle. python/BUILD fills the second, in
// bazel-bin.
absl::StatusOr<fs::path> FindPackageFolder() {
  const fs::path prefix = ProgramFolder().parent_path();
  const fs::path installed = prefix / "share/lockstep/python";
  for (const fs::path& folder : {installed, prefix / "python/package"}) {
    if (std::error_code ignored; fs::exists(folder / "lockstep/prepare/__main__.py", ignored))
      return folder;
  }
  return BadInput(installed.string(),
                  ": is missing, and text cannot be tokenized without it. Keep all the folders "
                  "that ./dev install writes.");
}

// The user's PYTHONPATH, PYTHONHOME and the like are meant for another Python, and the current
// folder may have a lockstep.py or a json.py. Python's -I would ignore both, but also our own
// PYTHONPATH. So the variables are left out here, and PYTHONSAFEPATH excludes the current folder.
std::vector<std::string> IsolatedEnvironment(const std::string& search_path) {
  std::vector<std::string> variables = {"PYTHONPATH=" + search_path, "PYTHONSAFEPATH=1"};
  for (char** variable = environ; *variable != nullptr; ++variable) {
    if (!std::string_view(*variable).starts_with("PYTHON")) variables.emplace_back(*variable);
  }
  return variables;
}

// Returns the null-terminated array that exec() takes. It points into `words`.
std::vector<char*> ForExec(std::vector<std::string>& words) {
  std::vector<char*> pointers(words.size() + 1);
  for (size_t i = 0; i < words.size(); ++i) pointers[i] = words[i].data();
  return pointers;
}

}  // namespace

absl::StatusOr<int> RunPythonModule(const std::string& module,
                                    const std::vector<std::string>& arguments) {
  ASSIGN_OR_RETURN(std::string folder, FindPackageFolder());
  // PYTHONPATH cannot hold a path with a colon, so such a folder is named by a descriptor.
  int descriptor = -1;
  const absl::Cleanup close_descriptor = [&] {
    if (descriptor >= 0) close(descriptor);
  };
  if (folder.find(':') != std::string::npos) {
    descriptor = open(folder.c_str(), O_PATH);
    if (descriptor < 0) return absl::ErrnoToStatus(errno, "cannot open " + folder);
    folder = absl::StrCat("/proc/self/fd/", descriptor);
  }

  const Interpreter python = FindInterpreter();
  // -s leaves out the user's site-packages, and -B writes no bytecode into the installation.
  std::vector<std::string> words = {python.program, "-s", "-B", "-m"};
  std::string search_path = folder;
  if (!python.pip_search_path.empty()) {
    absl::StrAppend(&search_path, ":", python.pip_search_path);
    words.emplace_back("lockstep.extras");  // It checks the module's libraries, and then runs it.
  }
  words.push_back(module);
  words.insert(words.end(), arguments.begin(), arguments.end());
  std::vector<std::string> variables = IsolatedEnvironment(search_path);
  const std::vector<char*> argv = ForExec(words), envp = ForExec(variables);

  const pid_t pid = fork();
  if (pid == 0) {
    prctl(PR_SET_PDEATHSIG, SIGTERM);  // Unlike SIGKILL, it lets the module finish its renames.
    dup2(STDERR_FILENO, STDOUT_FILENO);
    execvpe(argv[0], argv.data(), envp.data());
    _exit(kCannotRun);
  }
  int status = 0;
  if (pid < 0 || waitpid(pid, &status, 0) < 0)
    return absl::ErrnoToStatus(errno, "cannot run " + words[0]);
  if (!WIFEXITED(status)) {
    const bool memory = WTERMSIG(status) == SIGKILL || WTERMSIG(status) == SIGABRT;
    return PassingError("Python's ", module, " died of signal ", WTERMSIG(status),
                        memory ? ". It most likely ran out of memory: allow it 1.5 GiB." : "");
  }
  if (WEXITSTATUS(status) != kCannotRun) return WEXITSTATUS(status);
  return BadInput("cannot run ", words[0],
                  ". Use the programs that ./dev install gives, or set LOCKSTEP_PYTHON to a Python "
                  "with the libraries that pyproject.toml lists.");
}

}  // namespace lockstep
