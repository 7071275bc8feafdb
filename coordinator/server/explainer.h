// Answers `lockstep explain` without holding up the coordinator's thread.
#pragma once

#include <future>
#include <thread>

#include "base/error.h"
#include "base/status_macros.h"
#include "coordinator/record/explain.h"

namespace lockstep {

// To list packed rows takes the data's indexes, which may be large, or on a mount that hangs. So
// another thread does it, one request at a time, and a late answer is kept for the next try.
class Explainer {
 public:
  absl::StatusOr<v1::Explanation> Explain(const Record& record, const v1::ResolvedJob& job,
                                          int64_t step) {
    constexpr std::chrono::seconds kPatience{1};
    ASSIGN_OR_RETURN(const v1::StepRecord row, record.ReadStep(step));
    if (std::ranges::none_of(job.train_files(), &v1::Fingerprint::has_index))
      return ExplainRow(row, job);
    const bool idle =
        !answer_.valid() || answer_.wait_for(std::chrono::seconds(0)) == std::future_status::ready;
    if (idle && (!answer_.valid() || asked_ != row.SerializeAsString())) {
      std::packaged_task<v1::Explanation()> task([row, job] { return ExplainRow(row, job); });
      asked_ = row.SerializeAsString();
      answer_ = task.get_future();
      std::thread(std::move(task)).detach();
    }
    if (asked_ == row.SerializeAsString() &&
        answer_.wait_for(kPatience) == std::future_status::ready)
      return answer_.get();
    return PassingError(
        "the coordinator is still reading which rows a step had. Ask again in a moment.");
  }

 private:
  std::string asked_;  // The row that `answer_` is for.
  std::future<v1::Explanation> answer_;
};

}  // namespace lockstep
