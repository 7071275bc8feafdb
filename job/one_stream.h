// A run that began before there were sources reads each list of files as one stream.
#pragma once

#include "job/job_version.h"

namespace lockstep {

// Whether such a run's job has stayed one that does not ask for anything else by name.
inline bool StaysOneStream(const v1::ResolvedJob& before, const v1::ResolvedJob& now) {
  const v1::DataSpec& data = now.spec().data();
  return BeganAsStream(before) && data.packing() != v1::PACKING_ROWS && data.weights().empty() &&
         data.validation_share() == 0;
}

}  // namespace lockstep
