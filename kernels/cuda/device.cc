#include "kernels/cuda/device.h"

#include <thread>

#include "absl/strings/escaping.h"
#include "absl/strings/str_format.h"
#include "absl/time/clock.h"
#include "base/exit_code.h"
#include "base/status_macros.h"
#include "kernels/cuda/ops.h"

namespace lockstep::cuda {
namespace {

constexpr int kOldestArchitecture = 75;
constexpr int kFirstWithBf16 = 80;

// No CUDA error is retried. Many are sticky, and only a new process is rid of those.
absl::Status Check(cudaError_t error) {
  if (error == cudaSuccess) return absl::OkStatus();
  if (error == cudaErrorMemoryAllocation) {
    return BadInput(
        "the GPU has no memory left for CUDA's own needs, such as its kernels. Free it of other "
        "processes, lower batch.micro or data.sequence_length, or raise parallel.tensor.");
  }
  return absl::InternalError(
      absl::StrFormat("CUDA error %d: %s", static_cast<int>(error), cudaGetErrorString(error)));
}

struct CudaEvent final : Event {
  ~CudaEvent() override {
    if (handle != nullptr) cudaEventDestroy(handle);
  }
  cudaEvent_t handle = nullptr;
};

class CudaStream final : public Stream {
 public:
  explicit CudaStream(const std::shared_ptr<Peers>& peers) : peers_(peers) {}
  ~CudaStream() override {
    if (handle() != nullptr) cudaStreamDestroy(handle());
  }

  absl::Status Open(Tensor workspace) {
    // A stream with no workspace only carries collectives. They go first, since peers wait on them.
    int least = 0;
    int greatest = 0;
    RETURN_IF_ERROR(Check(cudaDeviceGetStreamPriorityRange(&least, &greatest)));
    RETURN_IF_ERROR(Check(cudaStreamCreateWithPriority(
        &context_.queue.stream, cudaStreamNonBlocking, workspace ? least : greatest)));
    if (workspace.bytes() < kGemmWorkspaceBytes) return absl::OkStatus();
    context_.scratch =
        workspace.Elements(kGemmWorkspaceBytes, workspace.bytes() - kGemmWorkspaceBytes);
    ASSIGN_OR_RETURN(context_.gemm,
                     Gemm::Create(handle(), workspace.Elements(0, kGemmWorkspaceBytes)));
    return absl::OkStatus();
  }

  cudaStream_t handle() const { return context_.queue.stream; }

  void Run(const Op& op) override {
    if (!status().ok()) return;
    const absl::Status queued = cuda::Run(op, context_);
    Fail(Check(context_.queue.error));
    Fail(queued);
  }

  void Record(Event& event) override {
    Fail(Check(cudaEventRecord(static_cast<CudaEvent&>(event).handle, handle())));
  }
  void WaitFor(const Event& event) override {
    Fail(Check(cudaStreamWaitEvent(handle(), static_cast<const CudaEvent&>(event).handle, 0)));
  }

  // It polls, since cudaStreamSynchronize has no deadline and cannot be woken. The GPU idles until
  // the wait ends, so it sleeps only once the wait is long enough for that not to matter.
  absl::Status Wait(absl::Time deadline) override {
    const absl::Time start = absl::Now();
    while (status().ok()) {
      const cudaError_t state = cudaStreamQuery(handle());
      if (state != cudaErrorNotReady) Fail(Check(state));
      // Also when the stream is done: an aborted collective finishes, with garbage.
      if (peers_ != nullptr) Fail(peers_->Poll());
      if (state != cudaErrorNotReady) break;
      const absl::Time now = absl::Now();
      if (now > deadline)
        Fail(absl::DeadlineExceededError(
            "the GPU did not finish its work in time. A peer may have stopped"));
      now - start < absl::Milliseconds(20) ? std::this_thread::yield()
                                           : absl::SleepFor(absl::Microseconds(50));
    }
    if (!status().ok() && peers_ != nullptr) peers_->Abort();
    return status();
  }

 private:
  const std::shared_ptr<Peers>& peers_;  // The device's.
  Context context_;
};

class CudaDevice final : public Gpu {
 public:
  explicit CudaDevice(const cudaDeviceProp& properties) : properties_(properties) {}

  std::string Description() const override {
    return absl::StrFormat("cuda (%s, sm_%d%d)", properties_.name, properties_.major,
                           properties_.minor);
  }

  std::string Identity() const override {
    return absl::BytesToHexString({properties_.uuid.bytes, sizeof properties_.uuid.bytes});
  }

  // CUDA and NCCL take some for themselves.
  int64_t MemoryBytes() const override {
    return static_cast<int64_t>(properties_.totalGlobalMem) / 10 * 9 - (1 << 30);
  }

  void SetPeers(std::shared_ptr<Peers> peers) override { peers_ = std::move(peers); }

  absl::StatusOr<Buffer> Allocate(int64_t bytes, Memory memory) override {
    // Host memory is pinned, or a copy would block the thread that queues it.
    const bool host = memory == Memory::kHost;
    void* data = nullptr;
    bytes = std::max<int64_t>(bytes, 1);
    const cudaError_t error =
        host ? cudaHostAlloc(&data, bytes, cudaHostAllocDefault) : cudaMalloc(&data, bytes);
    if (error == cudaErrorMemoryAllocation) {
      cudaGetLastError();  // Clears it.
      size_t free = 0;
      size_t total = 0;
      if (host || cudaMemGetInfo(&free, &total) != cudaSuccess)
        return absl::ResourceExhaustedError("out of memory");
      return absl::ResourceExhaustedError(
          absl::StrFormat("only %.2f of its %.2f GiB are free", free * 0x1p-30, total * 0x1p-30));
    }
    RETURN_IF_ERROR(Check(error));
    return Buffer(data, host ? cudaFreeHost : cudaFree);
  }

  int64_t WorkspaceBytes(const Workload& workload) const override {
    return cuda::WorkspaceBytes(workload);
  }

  absl::StatusOr<std::unique_ptr<Stream>> NewStream(Tensor workspace) override {
    auto stream = std::make_unique<CudaStream>(peers_);
    RETURN_IF_ERROR(stream->Open(workspace));
    return stream;
  }

  absl::StatusOr<std::unique_ptr<Event>> NewEvent() override {
    auto event = std::make_unique<CudaEvent>();
    RETURN_IF_ERROR(Check(cudaEventCreateWithFlags(&event->handle, cudaEventDisableTiming)));
    return event;
  }

 private:
  cudaDeviceProp properties_;
  std::shared_ptr<Peers> peers_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Gpu>> OpenGpu(int local_rank, DType precision) {
  int count = 0;
  const cudaError_t error = cudaGetDeviceCount(&count);
  if (error == cudaErrorInsufficientDriver || error == cudaErrorStubLibrary) {
    return absl::NotFoundError(
        absl::StrCat("there is no NVIDIA driver for CUDA ", CUDART_VERSION / 1000));
  }
  if (error == cudaErrorNoDevice || (error == cudaSuccess && count == 0))
    return absl::NotFoundError("no GPU is visible");
  // A GPU that is broken is not a reason to train on the CPU.
  if (error == cudaErrorSystemDriverMismatch || error == cudaErrorCompatNotSupportedOnDevice) {
    return BadInput(Check(error).message(),
                    ". Repair this host's NVIDIA driver, or set device to cpu.");
  }
  RETURN_IF_ERROR(Check(error));

  const int index = local_rank % count;
  cudaDeviceProp properties = {};
  RETURN_IF_ERROR(Check(cudaGetDeviceProperties(&properties, index)));
  const int architecture = 10 * properties.major + properties.minor;
  if (architecture < kOldestArchitecture) {
    return absl::NotFoundError(absl::StrCat(properties.name, " is sm_", architecture,
                                            ", and the oldest that Lockstep runs on is sm_",
                                            kOldestArchitecture));
  }
  if (precision == DType::kBF16 && architecture < kFirstWithBf16) {
    return BadInput("precision is bf16, but ", properties.name, " is sm_", architecture,
                    ", and bf16 needs sm_", kFirstWithBf16, ". Use fp16.");
  }
  RETURN_IF_ERROR(Check(cudaSetDevice(index)));
  return std::make_unique<CudaDevice>(properties);
}

CUstream_st* NativeStream(Stream& stream) { return static_cast<CudaStream&>(stream).handle(); }

}  // namespace lockstep::cuda
