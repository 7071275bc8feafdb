#include "job/job_file.h"

#include "base/status_macros.h"
#include "job/job_rules.h"
#include "storage/file.h"

namespace lockstep {
namespace {

constexpr int64_t kMaxJobFileBytes = 1 << 20;

}  // namespace

absl::StatusOr<JobFile> LoadJobFile(const std::filesystem::path& path,
                                    std::span<const std::string> overrides) {
  ASSIGN_OR_RETURN(const std::string text, ReadFile(path, kMaxJobFileBytes));
  JobFile job = {DefaultJobSpec(), Places(path), std::filesystem::absolute(path).parent_path()};
  RETURN_IF_ERROR(MergeYaml(text, path, job.spec, job.places));
  for (const std::string& assignment : overrides) {
    RETURN_IF_ERROR(MergeOverride(assignment, job.spec, job.places));
  }
  RETURN_IF_ERROR(CheckJobRules(job.spec, job.places));
  return job;
}

}  // namespace lockstep
