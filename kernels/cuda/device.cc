#include "kernels/cuda/device.h"

#include <sys/mman.h>

#include <algorithm>
#include <thread>

#include "absl/strings/escaping.h"
#include "absl/strings/str_format.h"
#include "absl/time/clock.h"
#include "base/error.h"
#include "base/status_macros.h"
#include "kernels/cuda/ops.h"
#include "kernels/cuda/wait_log.h"
#include "kernels/errors.h"

namespace lockstep::cuda {
namespace {

constexpr int kOldestArchitecture = 75;
constexpr int kFirstWithBf16 = 80;

int held_gpu = -1;  // The GPU that this process opened last.

// Turns a CUDA error into a status. None is retried, since many are sticky and only a new process
// is rid of those.
absl::Status Check(cudaError_t error) {
  if (error == cudaSuccess) return absl::OkStatus();
  if (error == cudaErrorMemoryAllocation) {
    return BadInput(
        "the GPU has no memory left for CUDA's own needs, such as its kernels. Free it of other "
        "processes, lower batch.micro or data.sequence_length, or raise parallel.tensor.");
  }
  return HostError(
      absl::StrFormat("CUDA error %d: %s", static_cast<int>(error), cudaGetErrorString(error)));
}

struct CudaEvent final : StreamEvent {
  ~CudaEvent() override {
    if (handle != nullptr) cudaEventDestroy(handle);
  }
  cudaEvent_t handle = nullptr;
};

class CudaStream final : public Stream {
 public:
  CudaStream(int gpu, const std::shared_ptr<Peers>& peers, const FastPaths& fast_paths)
      : peers_(peers), context_{fast_paths}, waits_(gpu, context_.queue) {}
  // cudaStreamDestroy alone returns at once, and the memory that queued work writes may be reused.
  ~CudaStream() override {
    if (handle() == nullptr) return;
    cudaStreamSynchronize(handle());
    cudaStreamDestroy(handle());
  }

  absl::Status Open(Tensor workspace) {
    // A stream with no workspace only carries collectives. It gets the highest priority, since
    // peers wait on it.
    int least = 0;
    int greatest = 0;
    RETURN_IF_ERROR(Check(cudaDeviceGetStreamPriorityRange(&least, &greatest)));
    RETURN_IF_ERROR(Check(cudaStreamCreateWithPriority(
        &context_.queue.stream, cudaStreamNonBlocking, workspace ? least : greatest)));
    if (workspace.bytes() < kGemmWorkspaceBytes) return absl::OkStatus();
    context_.scratch =
        workspace.Elements(kGemmWorkspaceBytes, workspace.bytes() - kGemmWorkspaceBytes);
    ASSIGN_OR_RETURN(context_.gemm,
                     Gemm::Create(context_.queue, workspace.Elements(0, kGemmWorkspaceBytes)));
    return absl::OkStatus();
  }

  cudaStream_t handle() const { return context_.queue.stream; }

  void Run(const Op& op) override {
    if (!status().ok()) return;
    const absl::Status queued = cuda::Run(op, context_);
    Fail(Check(context_.queue.error));
    Fail(queued);
  }

  void Record(StreamEvent& event) override {
    Fail(Check(cudaEventRecord(static_cast<CudaEvent&>(event).handle, handle())));
  }
  void WaitFor(const StreamEvent& event) override {
    const auto follow = [&] {
      return Check(cudaStreamWaitEvent(handle(), static_cast<const CudaEvent&>(event).handle, 0));
    };
    // A compute stream only ever waits for a side stream's collectives, so its wait counts as time
    // blocked on other ranks.
    context_.gemm != nullptr ? QueueWait(nullptr, follow) : Fail(follow());
  }

  void QueueWait(std::shared_ptr<CollectiveProgress> progress,
                 absl::FunctionRef<absl::Status()> queue) {
    if (!status().ok()) return;
    waits_.Around(std::move(progress), [&] {
      Fail(queue());
      return status().ok();
    });
    Fail(Check(context_.queue.error));
  }

  // This polls, since cudaStreamSynchronize has no deadline and cannot be woken. A late wake-up
  // leaves the GPU idle, so the loop spins at first, and sleeps only once the wait is long enough
  // for that not to matter.
  absl::Status Wait(absl::Time deadline) override {
    const absl::Time start = absl::Now();
    while (status().ok()) {
      const cudaError_t state = cudaStreamQuery(handle());
      if (state != cudaErrorNotReady) Fail(Check(state));
      // The peers are polled even if the stream is done, because an aborted collective finishes
      // with garbage.
      if (peers_ != nullptr) Fail(peers_->Poll());
      if (state != cudaErrorNotReady) break;
      const absl::Time now = absl::Now();
      if (now > deadline)
        Fail(
            StreamTimeoutError("the GPU did not finish its work in time. A peer may have stopped"));
      now - start < absl::Milliseconds(20) ? std::this_thread::yield()
                                           : absl::SleepFor(absl::Microseconds(50));
    }
    CountBlocked(waits_.TakeTime());
    if (!status().ok() && peers_ != nullptr) peers_->Abort();
    return status();
  }

 private:
  const std::shared_ptr<Peers>& peers_;  // The device owns it.
  Context context_;
  WaitLog waits_;
};

// The pages are touched now, so that a host that lacks them fails before step 1.
absl::StatusOr<Buffer> AllocatePageable(int64_t bytes) {
  const size_t size = std::max<int64_t>(bytes, 1);
  void* data = mmap(nullptr, size, PROT_READ | PROT_WRITE,
                    MAP_PRIVATE | MAP_ANONYMOUS | MAP_POPULATE, -1, 0);
  if (data == MAP_FAILED) return OutOfMemoryError("out of memory");
  return Buffer(data, [size](void* mapped) { munmap(mapped, size); });
}

class CudaDevice final : public Gpu {
 public:
  CudaDevice(Card card, std::string name) : card_(std::move(card)), name_(std::move(name)) {}

  std::string Description() const override {
    return absl::StrFormat("cuda (%s, sm_%d)", name_, card_.architecture);
  }

  std::string Arithmetic() const override { return Description(); }
  std::string Identity() const override { return card_.uuid; }
  const Card& card() const override { return card_; }
  int64_t MemoryBytes() const override { return card_.memory_bytes; }

  absl::Status FuseAttention(const FusedLayout& layout) override {
    ASSIGN_OR_RETURN(const FusedAttention fused, FusedAttention::Plan(layout, card_.index));
    fast_paths_.attention.insert_or_assign(layout.shape, fused);
    return absl::OkStatus();
  }
  void ChunkAttention() override { fast_paths_.attention.clear(); }
  void Use(GeluEpilogues epilogues) override { fast_paths_.gelu = epilogues; }

  void UseFirstArithmetic() override { fast_paths_.first_arithmetic = true; }

  absl::StatusOr<int64_t> FreeMemoryBytes() const override {
    size_t free = 0;
    size_t total = 0;
    RETURN_IF_ERROR(Check(cudaMemGetInfo(&free, &total)));
    // This process's context is already out of `free`. The tenth is for NCCL and the libraries.
    return std::min(MemoryBytes(), static_cast<int64_t>(free) - static_cast<int64_t>(total / 10));
  }

  void SetPeers(std::shared_ptr<Peers> peers) override { peers_ = std::move(peers); }

  absl::StatusOr<Buffer> Allocate(int64_t bytes, Memory memory) override {
    if (memory == Memory::kPageable) return AllocatePageable(bytes);
    // Host memory is pinned, or a copy would block the thread that queues it.
    const bool host = memory == Memory::kHost;
    void* data = nullptr;
    bytes = std::max<int64_t>(bytes, 1);
    const cudaError_t error =
        host ? cudaHostAlloc(&data, bytes, cudaHostAllocDefault) : cudaMalloc(&data, bytes);
    if (error == cudaErrorMemoryAllocation) {
      cudaGetLastError();  // Clears the error.
      size_t free = 0;
      size_t total = 0;
      if (host)
        return OutOfMemoryError(
            absl::StrFormat("%.1f MiB of it cannot be pinned", bytes * 0x1p-20));
      if (cudaMemGetInfo(&free, &total) != cudaSuccess) return OutOfMemoryError("out of memory");
      return OutOfMemoryError(
          absl::StrFormat("only %.2f of its %.2f GiB are free", free * 0x1p-30, total * 0x1p-30));
    }
    RETURN_IF_ERROR(Check(error));
    return Buffer(data, host ? cudaFreeHost : cudaFree);
  }

  int64_t WorkspaceBytes(const Workload& workload) const override {
    const auto fused = fast_paths_.attention.find(AttentionShape::Of(workload));
    if (fused == fast_paths_.attention.end()) return cuda::WorkspaceBytes(workload);
    return cuda::WorkspaceBytes(workload, fused->second.layout());
  }

  absl::StatusOr<std::unique_ptr<Stream>> NewStream(Tensor workspace) override {
    auto stream = std::make_unique<CudaStream>(card_.index, peers_, fast_paths_);
    RETURN_IF_ERROR(stream->Open(workspace));
    return stream;
  }

  absl::StatusOr<std::unique_ptr<StreamEvent>> NewEvent() override {
    auto event = std::make_unique<CudaEvent>();
    RETURN_IF_ERROR(Check(cudaEventCreateWithFlags(&event->handle, cudaEventDisableTiming)));
    return event;
  }

 private:
  const Card card_;
  const std::string name_;
  std::shared_ptr<Peers> peers_;
  FastPaths fast_paths_;
};

absl::StatusOr<int> CountGpus() {
  int count = 0;
  const cudaError_t error = cudaGetDeviceCount(&count);
  if (error == cudaErrorInsufficientDriver || error == cudaErrorStubLibrary) {
    return NoGpuError(absl::StrCat("there is no NVIDIA driver for CUDA ", CUDART_VERSION / 1000));
  }
  if (error == cudaErrorNoDevice || (error == cudaSuccess && count == 0))
    return NoGpuError("no GPU is visible");
  // A GPU that is broken is not a reason to train on the CPU.
  if (error == cudaErrorSystemDriverMismatch || error == cudaErrorCompatNotSupportedOnDevice) {
    return HostError(Check(error).message(),
                     ". Repair this host's NVIDIA driver, or set device to cpu.");
  }
  RETURN_IF_ERROR(Check(error));
  return count;
}

// Returns a GPU's description and its name. Fails if the GPU cannot do the job.
absl::StatusOr<std::pair<Card, std::string>> Inspect(int index, DType precision) {
  cudaDeviceProp properties = {};
  RETURN_IF_ERROR(Check(cudaGetDeviceProperties(&properties, index)));
  const int architecture = 10 * properties.major + properties.minor;
  if (architecture < kOldestArchitecture) {
    return NoGpuError(absl::StrCat(properties.name, " is sm_", architecture,
                                   ", and the oldest that Lockstep runs on is sm_",
                                   kOldestArchitecture));
  }
  if (precision == DType::kBF16 && architecture < kFirstWithBf16) {
    return BadInput("precision is bf16, but ", properties.name, " is sm_", architecture,
                    ", and bf16 needs sm_", kFirstWithBf16, ". Use fp16.");
  }
  // CUDA and NCCL take some memory for themselves.
  const int64_t memory = static_cast<int64_t>(properties.totalGlobalMem) / 10 * 9 - (1 << 30);
  return std::pair<Card, std::string>(
      {.index = index,
       .uuid = absl::BytesToHexString({properties.uuid.bytes, sizeof properties.uuid.bytes}),
       .architecture = architecture,
       .memory_bytes = memory,
       .held = index == held_gpu},
      properties.name);
}

}  // namespace

absl::StatusOr<std::unique_ptr<Gpu>> OpenGpu(int local_rank, DType precision) {
  ASSIGN_OR_RETURN(const int count, CountGpus());
  ASSIGN_OR_RETURN(const auto found, Inspect(local_rank % count, precision));
  const auto& [card, name] = found;
  RETURN_IF_ERROR(Check(cudaSetDevice(card.index)));
  held_gpu = card.index;
  return std::make_unique<CudaDevice>(card, name);
}

absl::StatusOr<std::vector<Card>> ListGpus(int local_rank, DType precision) {
  ASSIGN_OR_RETURN(const int count, CountGpus());
  std::vector<Card> cards;
  for (int distance = 0; distance < count; ++distance) {
    const auto found = Inspect((local_rank + distance) % count, precision);
    if (distance == 0) RETURN_IF_ERROR(found.status());
    if (found.ok()) cards.push_back(found->first);
  }
  std::ranges::stable_partition(cards, &Card::held);
  return cards;
}

absl::StatusOr<int> UsableCudnn() { return CudnnVersion(); }

void QueueCollective(Stream& stream, std::shared_ptr<CollectiveProgress> progress,
                     absl::FunctionRef<absl::Status()> queue) {
  static_cast<CudaStream&>(stream).QueueWait(std::move(progress), queue);
}

CUstream_st* NativeStream(Stream& stream) { return static_cast<CudaStream&>(stream).handle(); }

}  // namespace lockstep::cuda
