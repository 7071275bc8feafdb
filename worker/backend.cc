#include "worker/backend.h"

#include <algorithm>

#include "base/error.h"
#include "base/status_macros.h"
#include "job/job_file.h"
#include "kernels/cpu/device.h"
#include "worker/collectives/gloo_group.h"
#include "worker/collectives/nccl_group.h"
#include "worker/collectives/staged_group.h"
#include "worker/consensus.h"
#include "worker/fast_paths.h"
#include "worker/state/model_state.h"

namespace lockstep {
namespace {

void SetMicro(int micro, int wanted, Backend& backend) {
  backend.job.mutable_spec()->mutable_batch()->set_micro(micro);
  if (micro < wanted) {
    absl::StrAppend(&backend.description, ", with batch.micro lowered to ", micro, " to fit");
  } else if (backend.gpu_choices && backend.job.micro_is_auto()) {
    absl::StrAppend(&backend.description, ", with batch.micro ", micro);
  }
}

// `why` is empty if the job asks for the CPU.
absl::Status OpenCpu(const v1::Assignment& assignment, std::string_view why, Rendezvous& rendezvous,
                     Backend& backend) {
  const v1::JobSpec& spec = assignment.job().spec();
  if (spec.device() == v1::DEVICE_CUDA)
    return BadInput("device is cuda, but ", why,
                    ". Run where there is a usable GPU, or set device to cpu.");
  if (spec.attention() == v1::ATTENTION_FUSED)
    return BadInput("attention is fused, which only GPUs have, but ", why,
                    ". Set attention to auto.");
  const int threads = spec.threads() > 0
                          ? spec.threads()
                          : std::max(1, cpu::UsableCores() / assignment.local_workers());
  backend.device = cpu::NewDevice(threads, assignment.local_workers());
  backend.description =
      absl::StrCat(backend.device->Description(), why.empty() ? "" : ", since ", why);
  const Offer offer = {.cpu_threads = threads, .cpu_memory_bytes = backend.device->MemoryBytes()};
  ASSIGN_OR_RETURN(const Consensus consensus, Agree(assignment, offer, rendezvous));
  SetMicro(consensus.micro, spec.batch().micro(), backend);
  return absl::OkStatus();
}

// How a rank's collectives travel.
struct Transport {
  cuda::Gpu* gpu = nullptr;  // Null on the CPU.
  bool staged = false;
};

absl::StatusOr<Transport> OpenDevice(const v1::Assignment& assignment, Rendezvous& rendezvous,
                                     Backend& backend) {
  const v1::JobSpec& spec = assignment.job().spec();
  const DType dtype = DTypeOf(spec.precision());
  const absl::StatusOr<std::vector<cuda::Card>> cards =
      spec.device() == v1::DEVICE_CPU ? absl::NotFoundError("")
                                      : cuda::ListGpus(assignment.local_rank(), dtype);
  if (absl::IsNotFound(cards.status())) {
    RETURN_IF_ERROR(OpenCpu(assignment, cards.status().message(), rendezvous, backend));
    return Transport();
  }
  RETURN_IF_ERROR(cards.status());
  if (WorldSize(spec.parallel()) > 1) ChooseNcclAlgorithms(IsDeterministic(spec));

  ASSIGN_OR_RETURN(const Consensus consensus, Agree(assignment, {*cards}, rendezvous));
  const int place = consensus.gpus.cards().empty() ? 0 : consensus.gpus.cards(assignment.rank());
  ASSIGN_OR_RETURN(std::unique_ptr<cuda::Gpu> gpu, cuda::OpenGpu(cards->at(place).index, dtype));
  const Transport transport = {gpu.get(), consensus.staged};
  backend.description = gpu->Description();
  backend.device = std::move(gpu);
  ASSIGN_OR_RETURN(const Consensus fitted,
                   FitFreeMemory(assignment, consensus, *transport.gpu, rendezvous));
  ASSIGN_OR_RETURN(const FastPathChoice fast,
                   ChooseFastPaths(assignment, fitted, *transport.gpu, rendezvous));
  backend.description += ", " + fast.description;
  backend.gpu_choices = fast.choices;
  SetMicro(fast.choices.micro(), WantedMicroOnGpus(assignment), backend);
  if (transport.staged)
    backend.description +=
        ", with collectives staged through the host, which is slow, since ranks share a GPU";
  return transport;
}

}  // namespace

absl::StatusOr<Backend> OpenBackend(const v1::Assignment& assignment, const std::string& address,
                                    Rendezvous& rendezvous) {
  const v1::JobSpec& spec = assignment.job().spec();
  const absl::Duration timeout = ToDuration(spec.faults().step_timeout());
  Backend backend = {.job = assignment.job()};
  ASSIGN_OR_RETURN(const Transport transport, OpenDevice(assignment, rendezvous, backend));
  const auto [gpu, staged] = transport;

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
