#include "job/resized.h"

#include "job/layout.h"

namespace lockstep {
namespace {

// The first of equal shares is the largest.
int LargestShare(int total, int sharers) {
  return static_cast<int>(ShareOf(total, {0, sharers}).count);
}

}  // namespace

v1::ResolvedJob Resized(v1::ResolvedJob job, int data) {
  v1::JobSpec& spec = *job.mutable_spec();
  const v1::ParallelSpec full = spec.parallel();
  if (data == 0 || data == full.data()) return job;
  spec.mutable_parallel()->set_data(data);

  // The smallest micro-batch that needs no more turns leaves the least padding in the last one.
  const int share = LargestShare(spec.batch().global(), data);
  spec.mutable_batch()->set_micro(LargestShare(share, MicroBatchesOf(spec)));

  // A drill belongs to its step, so it moves to a rank that has the same tensors.
  for (v1::Drill& drill : *spec.mutable_inject())
    drill.set_rank(StandInFor(drill.rank(), full, spec.parallel()));
  return job;
}

int MicroBatchesOf(const v1::JobSpec& spec) {
  return LargestShare(LargestShare(spec.batch().global(), spec.parallel().data()),
                      spec.batch().micro());
}

}  // namespace lockstep
