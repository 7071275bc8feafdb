#include "worker/inventory.h"

#include <set>

#include "kernels/cpu/workspace.h"
#include "kernels/cuda/workspace.h"
#include "worker/trainer.h"

namespace lockstep {
namespace {

int64_t WorkspaceBytes(const Workload& workload, const Hardware& hardware) {
  if (!hardware.gpu) return cpu::WorkspaceBytes(workload, hardware.threads);
  if (hardware.fused) {
    const auto layout = cuda::FusedLayout::For(workload, *hardware.fused);
    if (layout.Obstacle().empty()) return cuda::WorkspaceBytes(workload, layout);
  }
  return cuda::WorkspaceBytes(workload);
}

bool NeedsMore(const RankInventory& one, const RankInventory& other, const Hardware& hardware) {
  return std::pair(hardware.Needs(one.bytes), one.bytes.total()) >
         std::pair(hardware.Needs(other.bytes), other.bytes.total());
}

// Only a few ranks need planning. Larger shares come first along every axis, so the fullest is a
// first tensor-parallel rank on the first or the last stage. Copies of the state differ only in the
// units that they write to a checkpoint, so it is one that writes the embedding, the first block or
// the head.
RankInventory FullestRankOfLayout(const v1::ResolvedJob& job, const Hardware& hardware) {
  const v1::ParallelSpec& parallel = job.spec().parallel();
  const int last = parallel.pipeline() - 1;
  const int64_t head = ShareOf(job.model().layers(), {last, last + 1}).count + (last == 0 ? 1 : 0);
  const int last_stage = last * parallel.data();
  const auto writer_of = [&](int64_t unit) {
    return static_cast<int>(unit % CopiesOfState(parallel)) * ZeroGroupSize(parallel);
  };
  RankInventory fullest;
  for (const int replica : std::set{0, writer_of(1), last_stage, last_stage + writer_of(head)}) {
    const int rank = replica * parallel.tensor();
    auto [bytes, workload] = Trainer::Plan(job, rank, !hardware.gpu);
    bytes[Use::kBuffers] += WorkspaceBytes(workload, hardware);
    if (NeedsMore({rank, bytes}, fullest, hardware)) fullest = {rank, bytes};
  }
  return fullest;
}

}  // namespace

// With the fewest replicas, a rank has the most samples and the most units to write. That layout
// is planned with the whole micro-batch, so that it stands for every size in between.
RankInventory FullestRank(const v1::ResolvedJob& job, Hardware hardware) {
  const int fewest = FewestReplicas(job.spec().parallel());
  if (fewest == job.spec().parallel().data()) return FullestRankOfLayout(job, hardware);
  v1::ResolvedJob shrunk = job;
  shrunk.mutable_spec()->mutable_parallel()->set_data(fewest);
  return FullestRankOfLayout(shrunk, hardware);
}

void FitMicroBatch(v1::ResolvedJob& job, Hardware hardware, int64_t memory_bytes) {
  v1::BatchSpec& batch = *job.mutable_spec()->mutable_batch();
  const int local = batch.global() / job.spec().parallel().data();
  while (job.micro_is_auto() && batch.micro() > 1 &&
         hardware.Needs(FullestRank(job, hardware).bytes) > memory_bytes) {
    do batch.set_micro(batch.micro() - 1);
    while (local % batch.micro() != 0);
  }
}

}  // namespace lockstep
