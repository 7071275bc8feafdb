#include "tests/cuda/runtime_double.h"

#include <sanitizer/asan_interface.h>
#include <sys/mman.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <fstream>
#include <iostream>
#include <list>
#include <map>
#include <memory>
#include <random>

#include "absl/strings/str_cat.h"
#include "tests/cuda/fibers.h"

struct CUstream_st {
  int number = 0;
  std::deque<lockstep::doubles::Task> tasks;
  bool reserved = false;
  bool polled = false;  // Since work was last queued.
};

struct CUevent_st {
  std::shared_ptr<bool> reached = std::make_shared<bool>(true);  // Of its latest record.
};

namespace lockstep::doubles {
namespace {

constexpr size_t kArenaBytes = size_t{1} << 36;
constexpr size_t kGranule = 256;

int64_t Setting(const char* name, int64_t fallback) {
  const char* text = std::getenv(name);
  return text == nullptr ? fallback : std::strtoll(text, nullptr, 10);
}

using Extents = std::map<const char*, size_t>;

bool Within(const Extents& extents, const void* address, size_t bytes) {
  const auto* first = static_cast<const char*>(address);
  const auto after = extents.upper_bound(first);
  return after != extents.begin() &&
         first + bytes <= std::prev(after)->first + std::prev(after)->second;
}

struct Runtime {
  // Opens device memory to the host, for as long as `work` plays the device.
  void AsDevice(const std::function<void()>& work) const {
    mprotect(arena, arena_used, PROT_READ | PROT_WRITE);
    work();
    mprotect(arena, arena_used, PROT_NONE);
  }

  bool Step(CUstream_st& stream) const {
    if (sticky != cudaSuccess || stream.tasks.empty() || !stream.tasks.front()()) return false;
    stream.tasks.pop_front();
    return true;
  }

  // In some waits the other streams run as late as they can, and in the rest as early. So a missing
  // event shows, whichever way it points. A seeded coin decides: if they took turns, a step with an
  // even number of waits would meet the same order every time.
  void Advance(CUstream_st& wanted) {
    const auto step_another = [&] {
      return std::ranges::any_of(
          streams, [&](CUstream_st& other) { return &other != &wanted && Step(other); });
    };
    AsDevice([&] {
      while (!wanted.tasks.empty() &&
             (others_first ? step_another() || Step(wanted) : Step(wanted) || step_another())) {
      }
    });
    if (wanted.tasks.empty()) others_first = coin() % 2 == 1;
  }

  // As freeing memory does, with no deadline.
  void Synchronize() {
    for (CUstream_st& stream : streams) {
      if (!stream.tasks.empty()) Advance(stream);
      Require(stream.tasks.empty() || sticky != cudaSuccess,
              "this call would wait for ever on a stream that waits for a peer");
    }
  }

  size_t FreeBytes() const {
    size_t free = Setting("DOUBLE_MEMORY", int64_t{1} << 32);
    for (const auto& [address, bytes] : device) free -= bytes;
    return free;
  }

  // Addresses are never reused, so a stale pointer stays bad.
  char* const arena = static_cast<char*>(
      mmap(nullptr, kArenaBytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0));
  size_t arena_used = 0;
  Extents device, pinned;
  std::list<CUstream_st> streams;
  int streams_made = 0;
  std::mt19937 coin{1};  // NOLINT(bugprone-random-generator-seed)
  bool others_first = false;
  int gpu = 0;
  cudaError_t sticky = cudaSuccess;
  int64_t fault_chances = 0;
  std::ofstream trace;
};

Runtime& State() {
  static auto* const runtime = new Runtime;
  return *runtime;
}

}  // namespace

void Violation(std::string_view rule) {
  std::cerr << "violation: " << rule << "\n";
  std::abort();
}

cudaError_t Enqueue(cudaStream_t stream, std::string_view name, Task task) {
  Require(stream != nullptr, "work goes on a stream of our own, never the default one");
  Require(!stream->reserved, "poll NCCL until it has accepted an operation, before queueing more");
  if (State().sticky != cudaSuccess) return State().sticky;
  Trace(name, stream);
  stream->polled = false;
  stream->tasks.push_back(std::move(task));
  return cudaSuccess;
}

cudaError_t LaunchKernel(const cudaLaunchConfig_t& config, std::function<void()> kernel) {
  const dim3 grid = config.gridDim;
  const dim3 block = config.blockDim;
  if (grid.x == 0 || block.x == 0 || block.x > 1024) return cudaErrorInvalidConfiguration;
  Require(
      grid.y * grid.z * block.y * block.z == 1 && block.x % 32 == 0 && config.dynamicSmemBytes == 0,
      "the harness runs one-dimensional grids of whole warps, with static shared memory");
  return Enqueue(config.stream, "launch",
                 [=, kernel = std::move(kernel), faults = FaultIsDue("sticky")] {
                   if (faults) State().sticky = cudaErrorIllegalAddress;
                   RunGrid(grid.x, block.x, kernel);
                   return true;
                 });
}

void Reserve(cudaStream_t stream, bool reserved) { stream->reserved = reserved; }

bool IsDeviceMemory(const void* address, size_t bytes) {
  return Within(State().device, address, bytes);
}

int CurrentGpu() { return State().gpu; }

bool FaultIsDue(std::string_view kind) {
  const char* fault = std::getenv("DOUBLE_FAULT");
  return fault != nullptr && fault == kind && CurrentGpu() == 1 &&
         State().fault_chances++ >= Setting("DOUBLE_FAULT_AFTER", 0);
}

void Trace(std::string_view name, cudaStream_t stream) {
  if (State().trace.is_open())
    State().trace << name << " " << (stream == nullptr ? 0 : stream->number) << "\n" << std::flush;
}

}  // namespace lockstep::doubles

using namespace lockstep::doubles;  // NOLINT(google-build-using-namespace)

cudaError_t cudaGetDeviceCount(int* count) {
  *count = static_cast<int>(Setting("DOUBLE_GPUS", 4));
  return *count > 0 ? static_cast<cudaError_t>(Setting("DOUBLE_DRIVER_ERROR", cudaSuccess))
                    : cudaErrorNoDevice;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int device) {
  const int architecture = static_cast<int>(Setting("DOUBLE_ARCHITECTURE", 90));
  *properties = {.name = "a test double",
                 .uuid = {{static_cast<char>(device)}},
                 .totalGlobalMem = static_cast<size_t>(Setting("DOUBLE_MEMORY", int64_t{1} << 32)),
                 .major = architecture / 10,
                 .minor = architecture % 10};
  return cudaSuccess;
}

cudaError_t cudaSetDevice(int device) {
  if (device >= Setting("DOUBLE_GPUS", 4)) return cudaErrorInvalidDevice;
  State().gpu = device;
  if (const char* folder = std::getenv("DOUBLE_TRACE"))
    State().trace.open(absl::StrCat(folder, "/gpu-", device, ".trace"));
  return cudaSuccess;
}

const char* cudaGetErrorString(cudaError_t error) {
  return error == cudaErrorIllegalAddress ? "an illegal memory access was encountered"
                                          : "an error from the test double";
}

cudaError_t cudaGetLastError() { return State().sticky; }

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  *free = State().FreeBytes();
  *total = Setting("DOUBLE_MEMORY", int64_t{1} << 32);
  return cudaSuccess;
}

cudaError_t cudaMalloc(void** address, size_t bytes) {
  Runtime& runtime = State();
  Trace("allocate");
  if (bytes > runtime.FreeBytes()) return cudaErrorMemoryAllocation;
  char* first = runtime.arena + runtime.arena_used;
  const size_t footprint = (bytes / kGranule + 2) * kGranule;
  runtime.arena_used += footprint;
  runtime.AsDevice([&] { std::memset(first, 0xFF, footprint); });  // A NaN in every type.
  ASAN_POISON_MEMORY_REGION(first + bytes, footprint - bytes);
  runtime.device[first] = bytes;
  *address = first;
  return cudaSuccess;
}

cudaError_t cudaFree(void* address) {
  State().Synchronize();
  const auto allocation = State().device.extract(static_cast<char*>(address));
  Require(!allocation.empty(), "cudaFree takes what cudaMalloc gave");
  madvise(static_cast<char*>(address) + -reinterpret_cast<uintptr_t>(address) % 4096,
          std::max<size_t>(allocation.mapped() / 4096, 1) * 4096 - 4096, MADV_DONTNEED);
  ASAN_POISON_MEMORY_REGION(address, allocation.mapped());
  return State().sticky;
}

cudaError_t cudaHostAlloc(void** address, size_t bytes, unsigned) {
  Trace("allocate");
  if (posix_memalign(address, kGranule, bytes) != 0) return cudaErrorMemoryAllocation;
  std::memset(*address, 0xFF, bytes);
  State().pinned[static_cast<char*>(*address)] = bytes;
  return cudaSuccess;
}

cudaError_t cudaFreeHost(void* address) {
  State().Synchronize();
  Require(State().pinned.erase(static_cast<char*>(address)) == 1,
          "cudaFreeHost takes what cudaHostAlloc gave");
  std::free(address);
  return State().sticky;
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind kind,
                            cudaStream_t stream) {
  Require(kind == cudaMemcpyDefault, "the double infers the direction of a copy");
  if (bytes == 0) return cudaSuccess;
  for (const void* end : {from, static_cast<const void*>(to)}) {
    Require(IsDeviceMemory(end, bytes) || Within(State().pinned, end, bytes),
            "a copy stays within device or pinned memory");
  }
  return Enqueue(stream, IsDeviceMemory(to, bytes) ? "upload" : "download", [=] {
    std::memcpy(to, from, bytes);
    return true;
  });
}

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  *least = 0;
  *greatest = -5;
  return cudaSuccess;
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned flags, int) {
  Require(flags == cudaStreamNonBlocking, "a stream does not synchronise with the default one");
  Trace("allocate");
  *stream = &State().streams.emplace_back(CUstream_st{.number = ++State().streams_made});
  return cudaSuccess;
}

// Stricter than CUDA, where the work would run on, and the next cudaFree would wait for it.
cudaError_t cudaStreamDestroy(cudaStream_t stream) {
  State().Synchronize();
  State().streams.remove_if([&](const CUstream_st& each) { return &each == stream; });
  return cudaSuccess;
}

// The first poll never finds the work done.
cudaError_t cudaStreamQuery(cudaStream_t stream) {
  if (!std::exchange(stream->polled, true)) {
    Trace("wait", stream);
  } else if (!stream->tasks.empty()) {
    State().Advance(*stream);
  }
  if (State().sticky != cudaSuccess) return State().sticky;
  return stream->tasks.empty() ? cudaSuccess : cudaErrorNotReady;
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned) {
  Trace("allocate");
  *event = new CUevent_st;
  return cudaSuccess;
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  delete event;
  return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  event->reached = std::make_shared<bool>(false);
  return Enqueue(stream, "record", [reached = event->reached] { return *reached = true; });
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned) {
  return Enqueue(stream, "follow", [reached = event->reached] { return *reached; });
}
