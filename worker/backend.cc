#include "worker/backend.h"

#include <algorithm>

#include "base/error.h"
#include "base/status_macros.h"
#include "job/job_file.h"
#include "kernels/cpu/device.h"
#include "kernels/errors.h"
#include "worker/collectives/nccl_group.h"
#include "worker/device_agreement.h"
#include "worker/fast_paths.h"
#include "worker/state/model_state.h"

namespace lockstep {
namespace {

class BackendChooser {
 public:
  BackendChooser(const v1::Assignment& assignment, Rendezvous& rendezvous,
                 absl::FunctionRef<void()> release_memory, Backend& backend)
      : assignment_(assignment),
        rendezvous_(rendezvous),
        release_memory_(release_memory),
        backend_(backend) {}

  absl::Status Choose() {
    if (spec_.device() == v1::DEVICE_CPU) return ChooseCpu(/*why=*/"");
    const absl::StatusOr<std::vector<cuda::Card>> cards =
        cuda::ListGpus(assignment_.local_rank(), DTypeOf(spec_.precision()));
    if (IsNoGpu(cards.status())) return ChooseCpu(cards.status().message());
    RETURN_IF_ERROR(cards.status());
    return ChooseGpu(*cards);
  }

 private:
  // `why` says why there is no GPU. It is empty if the job asks for the CPU.
  absl::Status ChooseCpu(std::string_view why) {
    RETURN_IF_ERROR(RefuseCpu(spec_, why));
    const int threads = ThreadsOf(assignment_);
    if (threads != backend_.cpu_threads) {
      CloseDevice();
      backend_.device = cpu::NewDevice(threads, assignment_.local_workers());
      backend_.cpu_threads = threads;
    }
    backend_.description =
        absl::StrCat(backend_.device->Description(), why.empty() ? "" : ", since ", why);
    const Offer offer = {.cpu_threads = threads,
                         .cpu_memory_bytes = backend_.device->MemoryBytes()};
    ASSIGN_OR_RETURN(const v1::DevicePlan plan, Agree(assignment_, offer, rendezvous_));
    SetMicroBatch(plan.micro(), /*wanted=*/spec_.batch().micro());
    return absl::OkStatus();
  }

  absl::Status ChooseGpu(const std::vector<cuda::Card>& cards) {
    if (WorldSize(spec_.parallel()) > 1) ChooseNcclAlgorithms(IsDeterministic(spec_));
    ASSIGN_OR_RETURN(v1::DevicePlan plan, Agree(assignment_, {cards}, rendezvous_));
    const cuda::Card& card = cards.at(plan.cards().empty() ? 0 : plan.cards(assignment_.rank()));
    const bool kept = OpenGpuSuits(card, plan);
    if (!kept) {
      CloseDevice();
      ASSIGN_OR_RETURN(std::unique_ptr<cuda::Gpu> gpu,
                       cuda::OpenGpu(card.index, DTypeOf(spec_.precision())));
      backend_.gpu = gpu.get();
      backend_.device = std::move(gpu);
    }
    ASSIGN_OR_RETURN(plan, FitFreeMemory(assignment_, plan, *backend_.gpu, rendezvous_));
    ASSIGN_OR_RETURN(const FastPathChoice fast, ChooseFastPaths(assignment_, plan, /*probed=*/kept,
                                                                *backend_.gpu, rendezvous_));
    // A new rank may have failed a probe, and the workspace depends on the kind of attention.
    if (kept && fast.choices.attention() != backend_.gpu_choices->attention()) release_memory_();
    backend_.gpu_choices = fast.choices;
    backend_.staged = plan.staged();
    backend_.description = absl::StrCat(backend_.gpu->Description(), ", ", fast.description);
    SetMicroBatch(fast.choices.micro(), /*wanted=*/WantedMicroOnGpus(assignment_));
    if (backend_.staged)
      backend_.description +=
          ", with collectives staged through the host, which is slow, since ranks share a GPU";
    return absl::OkStatus();
  }

  // Whether the GPU of the generation before is this card, and has passed the probes of just the
  // fast paths that the plan wants. To measure free memory or to probe, it must be empty.
  bool OpenGpuSuits(const cuda::Card& card, const v1::DevicePlan& plan) const {
    if (backend_.gpu == nullptr || backend_.gpu->card().index != card.index) return false;
    const v1::GpuChoices& choices = *backend_.gpu_choices;
    const int fused_micro = choices.attention() == v1::ATTENTION_FUSED ? choices.micro() : 0;
    return !plan.fits_free_memory() && plan.fused_micro() == fused_micro &&
           plan.tries_gelu_epilogues() != choices.separate_gelu();
  }

  void CloseDevice() {
    release_memory_();
    backend_ = Backend();
  }

  void SetMicroBatch(int micro, int wanted) {
    v1::ResolvedJob job = JobOfRanks(assignment_, micro);
    if (job.spec().batch().micro() != backend_.job.spec().batch().micro()) release_memory_();
    backend_.job = std::move(job);
    if (micro < wanted) {
      absl::StrAppend(&backend_.description, ", with batch.micro lowered to ", micro, " to fit");
    } else if (backend_.gpu != nullptr && backend_.job.micro_is_auto()) {
      absl::StrAppend(&backend_.description, ", with batch.micro ",
                      backend_.job.spec().batch().micro());
    }
  }

  const v1::Assignment& assignment_;
  const v1::JobSpec& spec_ = assignment_.job().spec();
  Rendezvous& rendezvous_;
  const absl::FunctionRef<void()> release_memory_;
  Backend& backend_;
};

}  // namespace

absl::Status RefuseCpu(const v1::JobSpec& spec, std::string_view why) {
  if (spec.device() == v1::DEVICE_CUDA)
    return BadInput("device is cuda, but ", why,
                    ". Run where there is a usable GPU, or set device to cpu.");
  if (spec.attention() == v1::ATTENTION_FUSED)
    return BadInput("attention is fused, which only GPUs have, but ", why,
                    ". Set attention to auto.");
  return absl::OkStatus();
}

int ThreadsOf(const v1::Assignment& assignment) {
  const int wanted = assignment.job().spec().threads();
  return wanted > 0 ? wanted : std::max(1, cpu::UsableCores() / assignment.local_workers());
}

absl::Status SettleBackend(const v1::Assignment& assignment, Rendezvous& rendezvous,
                           absl::FunctionRef<void()> release_memory, Backend& backend) {
  return BackendChooser(assignment, rendezvous, release_memory, backend).Choose();
}

}  // namespace lockstep
