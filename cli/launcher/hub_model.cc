#include "cli/launcher/hub_model.h"

#include <algorithm>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_split.h"
#include "base/exit_code.h"
#include "base/status_macros.h"
#include "cli/launcher/new_folders.h"
#include "cli/launcher/python.h"
#include "job/job_file.h"
#include "nlohmann/json.hpp"

namespace lockstep {
namespace {

namespace fs = std::filesystem;

// NAME or OWNER/NAME. If the first part is there on disk, a path was meant.
bool MayBeHubName(const std::string& written, const fs::path& job_folder) {
  const std::vector<std::string> parts = absl::StrSplit(written, '/');
  const auto is_allowed = [](char letter) {
    return absl::ascii_isalnum(letter) || letter == '-' || letter == '_' || letter == '.';
  };
  const auto is_name = [&](const std::string& part) {
    return absl::ascii_isalnum(part[0]) && std::ranges::all_of(part, is_allowed);
  };
  std::error_code ignored;
  return parts.size() <= 2 && std::ranges::all_of(parts, is_name) &&
         !fs::exists(fs::symlink_status(job_folder / parts[0], ignored));
}

}  // namespace

absl::Status FetchHubModel(const fs::path& job_file, const fs::path& cache,
                           std::vector<std::string>& overrides) {
  ASSIGN_OR_RETURN(const JobFile file, LoadJobFile(job_file, overrides));
  const std::string& name = file.spec.model().from();
  if (!MayBeHubName(name, file.folder)) return absl::OkStatus();
  const fs::path link = fs::absolute(cache) / "hub" / name;
  NewFolders folders;
  RETURN_IF_ERROR(folders.Create(link.parent_path()));
  ASSIGN_OR_RETURN(const int code, RunPythonModule("lockstep.download", {name, link}));
  if (code == kExitFailure && absl::StrContains(name, '/'))
    return PassingError(name, ": could not be fetched. Try again.");
  // After any other failure, which the module has explained, the name is refused as the path that
  // it is not.
  if (code == kExitDone) overrides.push_back("model.from=" + nlohmann::json(link.string()).dump());
  return absl::OkStatus();
}

}  // namespace lockstep
