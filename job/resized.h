// The job as the ranks of a run that has shrunk see it.
#pragma once

#include "proto/job.pb.h"

namespace lockstep {

// Returns the job on `data` replicas, where 0 stands for all of them. The global batch stays, so
// the shares may be uneven, and the micro-batch need not divide them. It never grows.
v1::ResolvedJob Resized(v1::ResolvedJob job, int data);

// How many micro-batches each replica runs in a step. All run as many as the largest share needs,
// since ZeRO has collectives in each.
int MicroBatchesOf(const v1::JobSpec& spec);

}  // namespace lockstep
