#include "coordinator/server/edited_job.h"

#include <algorithm>
#include <future>
#include <thread>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "job/amendments.h"
#include "job/resolve.h"

namespace lockstep {

std::string DescribeIgnoredEdits(const CoordinatorOptions& options, const v1::ResolvedJob& job) {
  constexpr std::chrono::seconds kPatience{2};
  std::packaged_task<absl::StatusOr<JobFile>()> load(
      [path = options.job_file, overrides = options.overrides] {
        return LoadJobFile(path, overrides);
      });
  std::future<absl::StatusOr<JobFile>> loaded = load.get_future();
  std::thread(std::move(load)).detach();
  const absl::StatusOr<JobFile> file = loaded.wait_for(kPatience) == std::future_status::ready
                                           ? loaded.get()
                                           : PassingError(options.job_file, ": does not answer");
  if (!file.ok()) {
    return absl::StrCat(
        "the run goes on with the job that it has, and its file cannot be read now: ",
        file.status().message());
  }

  std::vector<std::string> edits;
  for (const Change& edit : EditsSince(job, file->spec)) edits.push_back(edit.Describe());
  const bool set_by_hand = std::ranges::any_of(job.amendments(), [&](const v1::Amendment& one) {
    return ValueOfKey(file->spec, one.key()) != one.written();
  });
  if (edits.empty() && !set_by_hand && job.source_crc32c() != 0 &&
      job.source_crc32c() != SourceChecksum(*file))
    edits.emplace_back("a path or a drill changed");
  if (edits.empty()) return "";
  return absl::StrCat(options.job_file,
                      " has been edited, but the run goes on with the job that it has: ",
                      absl::StrJoin(edits, "; "),
                      ". Use `lockstep set`, or `lockstep stop` and start the run again.");
}

}  // namespace lockstep
