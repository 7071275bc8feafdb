#include "cli/verbs/step_follower.h"

#include <functional>
#include <string>

#include "base/status_macros.h"

namespace lockstep {
namespace {

// A step that was taken back and computed again may have the same loss, but not the same wall time.
size_t FingerprintOf(v1::StepRecord step) {
  step.clear_update_norm();
  step.clear_validation_loss();
  step.clear_validation_sources();
  return std::hash<std::string>()(step.SerializeAsString());
}

}  // namespace

absl::StatusOr<std::optional<int64_t>> StepFollower::Rewind(const Record& record) {
  // A read may fail, so nothing changes until all have succeeded.
  int64_t step = last_step_;
  size_t kept = fingerprints_.size();
  for (; kept > 0; --kept, --step) {
    ASSIGN_OR_RETURN(const std::optional<v1::StepRecord> row, record.FindStep(step));
    if (row && FingerprintOf(*row) == fingerprints_[kept - 1]) break;
  }
  if (step == last_step_) return std::nullopt;
  fingerprints_.resize(kept);
  last_step_ = step;
  return step;
}

absl::Status StepFollower::VisitNewSteps(const Record& record, bool run_has_ended,
                                         absl::FunctionRef<void(const v1::StepRecord&)> visit) {
  const auto pass_on = [&](const v1::StepRecord& step) {
    last_step_ = step.decision().step();
    fingerprints_.push_back(FingerprintOf(step));
    visit(step);
  };
  // The run may have gone back since Rewind(). So the query, which sees the record at one moment,
  // begins with the last visited step, and the later ones count only if that is unchanged.
  const int64_t last_visited = fingerprints_.empty() ? 0 : last_step_;
  bool continues = fingerprints_.empty();
  std::optional<v1::StepRecord> newest;
  RETURN_IF_ERROR(record.ForEachStepAfter(last_visited - 1, [&](const v1::StepRecord& step) {
    if (step.decision().step() == last_visited) {
      continues = continues || FingerprintOf(step) == fingerprints_.back();
    } else if (continues) {
      if (newest) pass_on(*newest);
      newest = step;
    }
  }));
  if (newest && run_has_ended) pass_on(*newest);
  return absl::OkStatus();
}

}  // namespace lockstep
