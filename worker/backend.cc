#include "worker/backend.h"

#include <algorithm>
#include <map>
#include <sstream>

#include "base/exit_code.h"
#include "base/status_macros.h"
#include "job/job_file.h"
#include "kernels/cpu/device.h"
#include "worker/collectives/gloo_group.h"
#include "worker/collectives/nccl_group.h"
#include "worker/collectives/staged_group.h"
#include "worker/inventory.h"
#include "worker/model_state.h"

namespace lockstep {
namespace {

constexpr char kCpu[] = "cpu";

// What all ranks must agree on.
struct Consensus {
  bool staged = false;  // Some share a GPU. Then none uses NCCL, so that all issue the same kind of
                        // collective.
  int micro = 0;
};

// Rank 0 works it out for everyone, which keeps the lookups linear in the ranks.
absl::StatusOr<Consensus> Agree(const v1::Assignment& assignment, const std::string& identity,
                                Hardware hardware, int64_t memory, Rendezvous& rendezvous) {
  const auto key_of = [](int rank) { return absl::StrCat("device/", rank); };
  rendezvous.Publish(key_of(assignment.rank()), absl::StrCat(identity, " ", memory));
  if (assignment.rank() == 0) {
    std::map<std::string, int> sharers;
    bool staged = false;
    for (int rank = 0; rank < WorldSize(assignment.job().spec().parallel()); ++rank) {
      ASSIGN_OR_RETURN(const std::string entry, rendezvous.Await(key_of(rank)));
      std::string other;
      int64_t bytes = 0;
      std::istringstream(entry) >> other >> bytes;
      if ((other == kCpu) != (identity == kCpu)) {
        return BadInput("device is auto, and only one of ranks 0 and ", rank,
                        " has a usable GPU. Set device to cuda to see why, or to cpu.");
      }
      const int count = hardware.gpu ? ++sharers[other] : 1;
      staged |= count > 1;
      memory = std::min(memory, bytes / count);
    }
    v1::ResolvedJob job = assignment.job();
    FitMicroBatch(job, hardware, memory);
    rendezvous.Publish("device/consensus",
                       absl::StrCat(staged ? 1 : 0, " ", job.spec().batch().micro()));
  }
  ASSIGN_OR_RETURN(const std::string entry, rendezvous.Await("device/consensus"));
  Consensus consensus;
  std::istringstream(entry) >> consensus.staged >> consensus.micro;
  return consensus;
}

int ThreadsFor(const v1::Assignment& assignment) {
  const int threads = assignment.job().spec().threads();
  return threads > 0 ? threads : std::max(1, cpu::UsableCores() / assignment.local_workers());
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
  backend.device = cpu::NewDevice(ThreadsFor(assignment), assignment.local_workers());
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
  ASSIGN_OR_RETURN(
      const Consensus consensus,
      Agree(assignment, gpu != nullptr ? gpu->Identity() : kCpu,
            {gpu != nullptr, ThreadsFor(assignment)}, backend.device->MemoryBytes(), rendezvous));
  const bool staged = consensus.staged;
  backend.job = assignment.job();
  backend.job.mutable_spec()->mutable_batch()->set_micro(consensus.micro);
  if (consensus.micro != spec.batch().micro())
    absl::StrAppend(&backend.description, ", with batch.micro lowered to ", consensus.micro,
                    " to fit");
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
  const int t = position.tensor.index, d = position.data.index, p = position.pipeline.index;
  Groups& groups = backend.groups;
  ASSIGN_OR_RETURN(groups.tensor, connect(absl::StrCat("tensor-", d, "-", p), position.tensor));
  ASSIGN_OR_RETURN(groups.data, connect(absl::StrCat("data-", t, "-", p), position.data));
  ASSIGN_OR_RETURN(groups.pipeline,
                   connect(absl::StrCat("pipeline-", t, "-", d), position.pipeline));
  if (assignment.job().model().tied_head() && position.first_stage() != position.last_stage()) {
    ASSIGN_OR_RETURN(groups.mirror, connect(absl::StrCat("mirror-", t, "-", d),
                                            {position.last_stage() ? 1 : 0, 2}));
  }
  const int copies = KvCopies(assignment.job().model(), position.tensor.size);
  ASSIGN_OR_RETURN(groups.kv,
                   connect(absl::StrCat("kv-", t / copies, "-", d, "-", p), {t % copies, copies}));
  return backend;
}

}  // namespace lockstep
