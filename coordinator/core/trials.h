// A pure function from the trials of one step to what they prove about the devices.
//
// A trial is one computation of the step, at home or in a rotation, where each replica computes
// another's share of the batch. Every step that is tried goes home, rotation, home. More follow
// only while some share has results that differ, and no majority.
#pragma once

#include <cstdint>
#include <vector>

#include "proto/record.pb.h"

namespace lockstep {

struct Suspect {
  uint64_t worker = 0;  // Its incarnation.
  int rank = 0;         // The one that it held in the trial.
};

struct Weighing {
  enum Kind : uint8_t {
    // The last trial was at home, and is right. Each suspect was wrong once: a glitch.
    kSound,
    kComputeAgain,  // With `rotation`.
    kFaulty,        // The one suspect was wrong more than once.
    kSplit,         // The suspects disagree, and the result of one more worker would settle it.
    // A wrong result has spread among tensor or pipeline peers, so any of the suspects may be at
    // fault.
    kSpread,
  };

  Kind kind = kSound;
  int rotation = 0;
  std::vector<Suspect> suspects;  // By rank.
};

// Requires at least one trial. Each has an opinion from every rank of `layout`.
Weighing Weigh(const google::protobuf::RepeatedPtrField<v1::Trial>& trials,
               const v1::ParallelSpec& layout);

}  // namespace lockstep
