#include "worker/backend.h"

#include <algorithm>
#include <set>

#include "base/exit_code.h"
#include "base/status_macros.h"
#include "job/job_file.h"
#include "kernels/cpu/device.h"
#include "worker/collectives/gloo_group.h"
#include "worker/collectives/nccl_group.h"
#include "worker/collectives/staged_group.h"
#include "worker/model_state.h"

namespace lockstep {
namespace {

constexpr char kCpu[] = "cpu";

// Whether any two ranks share a GPU. Then none uses NCCL, so that all issue the same kind of
// collective. Rank 0 finds out for everyone, which keeps the lookups linear in the ranks.
absl::StatusOr<bool> AnyGpuIsShared(const v1::Assignment& assignment, const std::string& identity,
                                    Rendezvous& rendezvous) {
  const auto key_of = [](int rank) { return absl::StrCat("device/", rank); };
  rendezvous.Publish(key_of(assignment.rank()), identity);
  if (assignment.rank() == 0) {
    const int ranks = WorldSize(assignment.job().spec().parallel());
    std::set<std::string> distinct;
    for (int rank = 0; rank < ranks; ++rank) {
      ASSIGN_OR_RETURN(const std::string other, rendezvous.Await(key_of(rank)));
      if ((other == kCpu) != (identity == kCpu)) {
        return BadInput("device is auto, and only one of ranks 0 and ", rank,
                        " has a usable GPU. Set device to cuda to see why, or to cpu.");
      }
      distinct.insert(other);
    }
    rendezvous.Publish("device/shared",
                       identity != kCpu && std::ssize(distinct) < ranks ? "yes" : "no");
  }
  ASSIGN_OR_RETURN(const std::string shared, rendezvous.Await("device/shared"));
  return shared == "yes";
}

// Sets the backend's device, and returns it if it is a GPU.
absl::StatusOr<cuda::Gpu*> ChooseDevice(const v1::Assignment& assignment, Backend& backend) {
  const v1::JobSpec& spec = assignment.job().spec();
  std::string why_cpu;
  if (spec.device() != v1::DEVICE_CPU) {
    absl::StatusOr<std::unique_ptr<cuda::Gpu>> gpu =
        cuda::OpenGpu(assignment.local_rank(), DTypeOf(spec.precision()));
    if (gpu.ok()) {
      cuda::Gpu* chosen = gpu->get();
      backend = {.device = *std::move(gpu), .description = chosen->Description()};
      return chosen;
    }
    if (!absl::IsNotFound(gpu.status())) return gpu.status();
    if (spec.device() == v1::DEVICE_CUDA) {
      return BadInput("device is cuda, but ", gpu.status().message(),
                      ". Run where there is a usable GPU, or set device to cpu.");
    }
    why_cpu = absl::StrCat(", since ", gpu.status().message());
  }
  const int sharers = assignment.local_workers();
  backend.device = cpu::NewDevice(
      spec.threads() > 0 ? spec.threads() : std::max(1, cpu::UsableCores() / sharers), sharers);
  backend.description = backend.device->Description() + why_cpu;
  return nullptr;
}

}  // namespace

absl::StatusOr<Backend> OpenBackend(const v1::Assignment& assignment, const std::string& address,
                                    Rendezvous& rendezvous) {
  const v1::JobSpec& spec = assignment.job().spec();
  const absl::Duration timeout = ToDuration(spec.faults().step_timeout());
  Backend backend;
  ASSIGN_OR_RETURN(cuda::Gpu* const gpu, ChooseDevice(assignment, backend));
  ASSIGN_OR_RETURN(const bool staged,
                   AnyGpuIsShared(assignment, gpu != nullptr ? gpu->Identity() : kCpu, rendezvous));
  if (staged)
    backend.description +=
        ", with collectives staged through the host, which is slow, since ranks share a GPU";

  const std::shared_ptr<Nccl> nccl =
      gpu != nullptr && !staged ? Nccl::Start(*gpu, timeout) : nullptr;
  const auto connect = [&](const std::string& name,
                           Axis axis) -> absl::StatusOr<std::unique_ptr<Group>> {
    if (axis.size == 1) return std::make_unique<SoloGroup>();
    if (nccl != nullptr) return nccl->Connect(name, axis, rendezvous);
    ASSIGN_OR_RETURN(std::unique_ptr<Group> host,
                     ConnectGlooGroup({name, axis, address, timeout}, rendezvous));
    return staged ? StageThroughHost(std::move(host), *gpu) : std::move(host);
  };
  const Position position = Position::OfRank(assignment.rank(), spec.parallel());
  ASSIGN_OR_RETURN(backend.groups.tensor,
                   connect(absl::StrCat("tensor-", position.data.index), position.tensor));
  ASSIGN_OR_RETURN(backend.groups.data,
                   connect(absl::StrCat("data-", position.tensor.index), position.data));
  return backend;
}

}  // namespace lockstep
