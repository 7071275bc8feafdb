// GPT-2, split between tensor-parallel ranks as in Megatron-LM.
#pragma once

#include "job/parameters.h"
#include "proto/job.pb.h"
#include "worker/memory_plan.h"
#include "worker/model/unit.h"

namespace lockstep {

Model MakeGpt2(const v1::ResolvedJob& job, Axis tensor, const ModelState& state, MemoryPlan& plan);

}  // namespace lockstep
