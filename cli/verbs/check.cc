// `lockstep check` says whether a coordinator with the same flags would take the job, and whether
// the workers' hosts have room for it. It changes nothing, so it may run beside a live coordinator.
#include <iostream>

#include "absl/time/time.h"
#include "base/command_line.h"
#include "base/error.h"
#include "base/exit_code.h"
#include "base/log.h"
#include "base/status_macros.h"
#include "base/text.h"
#include "cli/verbs/layouts.h"
#include "cli/verbs/verbs.h"
#include "coordinator/record/record.h"
#include "coordinator/server/choose_job.h"
#include "coordinator/server/flags.h"
#include "coordinator/server/resume.h"
#include "job/job_file.h"
#include "job/job_paths.h"
#include "job/layout.h"

namespace lockstep {
namespace {

constexpr int kMostHostWorkers = 256;
constexpr double kAssumedBytesPerSecond = 1e9;  // Of the checkpoints' storage.

struct Host {
  int workers = 1;
  int64_t memory_limit = kAnyMemory;
  int64_t memory_request = kAnyMemory;
};

absl::Status CheckMemory(v1::ResolvedJob job, const Host& host) {
  const Hardware hardware = HardwareFor(job.spec());
  const int workers = std::min(host.workers, WorldSize(job.spec().parallel()));
  ChooseMicroBatch(job, hardware, hardware.gpu ? kAnyMemory : host.memory_limit / workers);
  const Inventory rank = FullestRank(job, hardware).bytes;
  const int64_t needed = workers * (hardware.gpu ? rank[Use::kHost] : rank.total());
  const auto shortfall = [&](std::string_view bound, int64_t bytes) {
    return absl::StrCat("the workers of one host need at least ", FormatSize(needed),
                        " of its memory, and their ", bound, " is ", FormatSize(bytes),
                        ". Raise it (in the chart, workers.resources), or see `lockstep plan` for "
                        "a layout that needs less.");
  };
  if (needed > host.memory_limit) return BadInput(shortfall("limit", host.memory_limit));
  if (needed > host.memory_request) Log("warning: " + shortfall("request", host.memory_request));
  return absl::OkStatus();
}

// A spot node gives what notice it gives, so this is no reason to refuse.
void WarnOfShortGrace(const v1::ResolvedJob& job) {
  const int64_t bytes = CheckpointBytes(job);
  const absl::Duration needed =
      absl::Ceil(absl::Seconds(bytes / kAssumedBytesPerSecond), absl::Seconds(1));
  const absl::Duration grace = ToDuration(job.spec().faults().grace_period());
  if (needed <= grace) return;
  Log(absl::StrCat("warning: a checkpoint of ", FormatSize(bytes), " takes ",
                   absl::FormatDuration(needed), " at 1 GB/s, and faults.grace_period is ",
                   absl::FormatDuration(grace),
                   ". Raise it (in the chart, gracePeriodSeconds), or a stop may cost steps."));
}

}  // namespace

absl::StatusOr<int> CheckVerb(CommandLine& line) {
  CoordinatorFlags flags;
  Host host;
  flags.AddTo(line);
  line.AddNumber("host-workers", 1, kMostHostWorkers, &host.workers, "the workers of one host (1)")
      .OrVariable("LOCKSTEP_HOST_WORKERS");
  line.AddSize("memory-limit", &host.memory_limit, "refuse if they need more of the host's memory")
      .OrVariable("LOCKSTEP_MEMORY_LIMIT");
  line.AddSize("memory-request", &host.memory_request, "warn if they need more")
      .OrVariable("LOCKSTEP_MEMORY_REQUEST");
  RETURN_IF_ERROR(line.Parse());
  RETURN_IF_ERROR(CheckLocalFolder("--run-dir", flags.run_dir));

  CoordinatorOptions options = {.folder = {flags.run_dir},
                                .adopt_checkpoint = flags.adopt_checkpoint};
  ASSIGN_OR_RETURN(const Record::Header stored, Record::ReadAnyHeaderIn(options.folder));
  // As for new workers, the inputs are looked at even if the job is written as it was.
  ASSIGN_OR_RETURN(options.job, flags.same_job ? StoredJob(options.folder)
                                               : ChooseJob(options.folder, flags.job,
                                                           flags.overrides, /*new_workers=*/true));
  ASSIGN_OR_RETURN(const std::vector<std::string> changes, ForeseeOpening(options, stored));
  if (!IsExternal(options.job.spec())) {
    RETURN_IF_ERROR(CheckMemory(options.job, host));
    WarnOfShortGrace(options.job);
  }

  for (const std::string& change : changes) std::cout << Printable(change) << "\n";
  const int64_t step = stored.state.head().decision().step();
  std::cout << (step == 0
                    ? "A run can begin with this job.\n"
                    : absl::StrCat("The run can go on from step ", step, " with this job.\n"));
  return kExitDone;
}

}  // namespace lockstep
