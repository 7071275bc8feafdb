// The tally: how many steps the run has ever decided, kept in the lock's file. SQLite takes a
// damaged part of its log for a commit that was cut short, and drops it and all after it without a
// word. Only a count from outside the record shows that.
#pragma once

#include <cstdint>
#include <string>

#include "coordinator/record/run_folder.h"
#include "proto/record.pb.h"
#include "storage/file.h"

namespace lockstep {

// Call it once `state` is stored. It does not sync, since a tally that lags raises no false alarm.
void WriteTally(const Descriptor& lock, const v1::RunState& state);

// Returns 0 if there is none. Call it before reading the record, which may be growing.
int64_t ReadTally(const RunFolder& folder);

// Returns an empty string if `state` has all the steps of the tally.
std::string DescribeLostSteps(const RunFolder& folder, int64_t tally, const v1::RunState& state);

}  // namespace lockstep
