// A record in memory, for the core's unit tests and the simulation.
#pragma once

#include <map>
#include <vector>

#include "absl/log/check.h"
#include "coordinator/core/effect_executor.h"
#include "coordinator/core/run.h"
#include "job/blend_weights.h"
#include "job/job_file.h"

namespace lockstep {

class MemoryRecord final : public RecordWriter {
 public:
  // Each text of `job` is YAML, and overrides the defaults and the texts before it.
  explicit MemoryRecord(const std::vector<std::string>& job,
                        const v1::JobSpec& defaults = DefaultJobSpec()) {
    stored_.run_id = "id";
    stored_.checkpoint_root = "/checkpoints";
    *stored_.job.mutable_spec() = defaults;
    Places places;
    for (const std::string& text : job)
      CHECK_OK(MergeYaml(text, "test", *stored_.job.mutable_spec(), places));
    ReweighFrom(1, stored_.job);
    for (const std::string& name : stored_.job.spec().data().validation())
      stored_.job.add_validation_sources()->set_name(name);
  }

  // Returns what a new coordinator finds. The record must outlive the Run that is made from it.
  Run::Setup Open() const {
    Run::Setup setup = stored_;
    setup.read_step = [this](int64_t step) {
      return steps_.contains(step) ? std::optional(steps_.at(step)) : std::nullopt;
    };
    return setup;
  }

  absl::Status Write(const Writes& writes) override {
    if (writes.job) stored_.job = *writes.job;
    if (writes.state) stored_.state = *writes.state;
    if (writes.membership) stored_.membership = *writes.membership;
    if (writes.checkpoints) stored_.checkpoints = *writes.checkpoints;
    if (writes.update_norm && !steps_.at(writes.update_norm->step).has_update_norm())
      steps_.at(writes.update_norm->step).set_update_norm(writes.update_norm->norm);
    if (writes.supersede_from)
      steps_.erase(steps_.lower_bound(*writes.supersede_from), steps_.end());
    if (writes.step) CHECK(steps_.emplace(writes.step->decision().step(), *writes.step).second);
    if (writes.validation) AddValidation(*writes.validation, steps_.at(writes.validation->step()));
    return absl::OkStatus();
  }

  const Run::Setup& stored() const { return stored_; }
  const std::map<int64_t, v1::StepRecord>& steps() const { return steps_; }

 private:
  Run::Setup stored_;
  std::map<int64_t, v1::StepRecord> steps_;
};

}  // namespace lockstep
