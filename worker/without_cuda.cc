// Takes the place of the CUDA back end and of NCCL, in a build that has no toolkit and in a wheel's
// worker for CPUs.
#include <cstdlib>

#include "absl/log/log.h"
#include "kernels/errors.h"
#include "worker/collectives/nccl_group.h"

namespace lockstep {

namespace {

absl::Status NotBuilt() {
  // In a wheel, bin/worker_chooser.cc says why it did not start the worker that has CUDA.
  if (const char* why = std::getenv("LOCKSTEP_WHY_NOT_CUDA"); why != nullptr)
    return NoGpuError(why);
  return NoGpuError("this worker was built without CUDA (build it with LOCKSTEP_CUDA=on)");
}

}  // namespace

absl::StatusOr<std::unique_ptr<cuda::Gpu>> cuda::OpenGpu(int, DType) { return NotBuilt(); }
absl::StatusOr<std::vector<cuda::Card>> cuda::ListGpus(int, DType) { return NotBuilt(); }
absl::StatusOr<int> cuda::UsableCudnn() { return NotBuilt(); }

void SetNcclDefaults() {}
void ChooseNcclAlgorithms(bool) {}
int NcclVersion() { return 0; }

std::shared_ptr<Nccl> Nccl::Start(cuda::Gpu&, absl::Duration) {
  LOG(FATAL) << "there can be no Gpu";
}

}  // namespace lockstep
