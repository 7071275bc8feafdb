// Finds the samples of a suspicious step in the user's own files.
#pragma once

#include <vector>

#include "cli/render/views.h"
#include "proto/operator.pb.h"

namespace lockstep {

// Returns an object for each sample, with as many of `file`, `row`, `last_row` and `text` as can be
// found from this host. It logs what stands in the way of the others.
std::vector<Json> FindSources(const v1::Explanation& explanation);

}  // namespace lockstep
