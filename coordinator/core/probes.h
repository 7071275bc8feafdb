// What the ranks' probes of one step come to.
#pragma once

#include <span>
#include <string>

#include "proto/record.pb.h"

namespace lockstep {

// Joins the ranks' measurements of each unit, and adds them to the row.
void AddProbes(std::span<const v1::Vote> votes, v1::StepRecord& row);

// Returns the first unit whose output was not finite, or an empty string.
std::string FirstOverflowedUnit(const v1::StepRecord& row);

// Sets the share of the gradients between units that underflow, and how often the loss scale could
// double until the largest measured gradient overflows. Changes nothing without a finite probe.
void ReadProbes(const v1::StepRecord& row, v1::Precision precision, v1::Readings& readings);

}  // namespace lockstep
