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

}  // namespace

// Only a few ranks need planning. Larger shares come first along every axis, so the fullest is a
// first tensor-parallel rank on the first or the last stage. Replicas differ only in the units that
// they copy for a checkpoint, so it is one that writes the embedding, the first block or the head.
RankInventory FullestRank(const v1::ResolvedJob& job, Hardware hardware) {
  const v1::ParallelSpec& parallel = job.spec().parallel();
  const int last = parallel.pipeline() - 1;
  const int64_t head = ShareOf(job.model().layers(), {last, last + 1}).count + (last == 0 ? 1 : 0);
  const int last_stage = last * parallel.data();
  RankInventory fullest;
  for (const int replica : std::set{0, 1 % parallel.data(), last_stage,
                                    last_stage + static_cast<int>(head % parallel.data())}) {
    const int rank = replica * parallel.tensor();
    auto [bytes, workload] = Trainer::Plan(job, rank, !hardware.gpu);
    bytes[Use::kBuffers] += WorkspaceBytes(workload, hardware);
    if (std::pair(hardware.Needs(bytes), bytes.total()) >
        std::pair(hardware.Needs(fullest.bytes), fullest.bytes.total()))
      fullest = {rank, bytes};
  }
  return fullest;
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
