// The last line of a run, and the advice in it.
#pragma once

#include <cstdint>
#include <string>

#include "coordinator/core/step_log.h"

namespace lockstep {

// Returns why a run that has taken all its steps has nothing to show for them, or an empty string.
std::string ReasonNotDone(const v1::JobSpec& spec, const StepLog& steps);

// Returns what follows DescribeCompletion() if the final weights look unsound, or an empty string.
std::string WarningAtTheEnd(const StepLog& steps);
bool HasWarning(const std::string& last_line);

// These two are for a run that has completed its steps, and for one whose scaler has halted it.
std::string DescribeCompletion(const v1::JobSpec& spec, const v1::StepRecord& last);
std::string DescribeDivergence(const v1::JobSpec& spec, const StepLog& steps,
                               const std::string& run_dir);

// Returns a sentence with the command that goes back to `step`, with a learning rate that the run
// has borne before. `run_dir` is as the coordinator was given it.
std::string AdviseRollback(const v1::JobSpec& spec, const StepLog& steps, int64_t step,
                           const std::string& run_dir);

}  // namespace lockstep
