#include "tests/cuda/runtime_double.h"

#include <fcntl.h>
#include <sanitizer/asan_interface.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <fstream>
#include <iostream>
#include <list>
#include <map>
#include <memory>
#include <mutex>
#include <random>

#include "absl/strings/str_cat.h"
#include "tests/cuda/counting.h"
#include "tests/cuda/fibers.h"

struct CUstream_st {
  int number = 0;
  std::deque<lockstep::doubles::Task> tasks;
  bool reserved = false;
  bool polled = false;  // Whether it has been polled since work was last queued.
};

struct CUevent_st {
  struct Mark {
    std::chrono::steady_clock::time_point when;
    std::atomic<bool> reached = false;
  };

  std::shared_ptr<Mark> Latest() {
    const std::scoped_lock lock(mutex);
    return latest;
  }

  const bool timed;
  std::mutex mutex;
  std::shared_ptr<Mark> latest;  // Null until it is first recorded.
};

namespace lockstep::doubles {
namespace {

constexpr size_t kArenaBytes = size_t{1} << 38;
constexpr size_t kGranule = 256;
constexpr size_t kHugePage = 2 << 20;

thread_local int threads_gpu = 0;

using Extents = std::map<const char*, size_t>;

bool Within(const Extents& extents, const void* address, size_t bytes) {
  const auto* first = static_cast<const char*>(address);
  const auto after = extents.upper_bound(first);
  return after != extents.begin() &&
         first + bytes <= std::prev(after)->first + std::prev(after)->second;
}

// Maps the memory that plays the device's. Each poll changes its protection, which is faster with
// huge pages. The counting mode does without them, since it touches too little of each page.
char* MapArena() {
  void* mapped = mmap(nullptr, kArenaBytes + kHugePage, PROT_NONE,
                      MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  char* arena = static_cast<char*>(mapped) + -reinterpret_cast<uintptr_t>(mapped) % kHugePage;
  madvise(arena, kArenaBytes, IsCounting() ? MADV_NOHUGEPAGE : MADV_HUGEPAGE);
  return arena;
}

struct Runtime {
  // Opens device memory to the host, for as long as `work` plays the device.
  void AsDevice(const std::function<void()>& work) const {
    const size_t whole_pages = (arena_used / kHugePage + 1) * kHugePage;
    mprotect(arena, whole_pages, PROT_READ | PROT_WRITE);
    work();
    mprotect(arena, whole_pages, PROT_NONE);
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

  // Runs all streams to their end with no deadline, as cudaFree does.
  void Synchronize() {
    for (CUstream_st& stream : streams) {
      if (!stream.tasks.empty()) Advance(stream);
      while (hung) pause();
      Require(stream.tasks.empty() || sticky != cudaSuccess,
              "this call would wait for ever on a stream that waits for a peer");
    }
  }

  size_t FreeBytes() const {
    size_t free = Setting("DOUBLE_MEMORY", int64_t{1} << 32) - Setting("DOUBLE_TAKEN", 0);
    for (const auto& [address, bytes] : device) free -= bytes;
    return free;
  }

  // Addresses are never reused, so a stale pointer stays bad.
  char* const arena = MapArena();
  size_t arena_used = 0;
  Extents device, pinned;
  std::list<CUstream_st> streams;
  int streams_made = 0;
  std::mt19937 coin{1};  // NOLINT(bugprone-random-generator-seed)
  bool others_first = false;
  int gpu = 0;
  pid_t gpu_user = 0;  // The process that has a context on it. A child of fork() starts afresh.
  bool hung = false;
  cudaError_t sticky = cudaSuccess;
  int64_t fault_chances = 0;
  std::ofstream trace;
};

Runtime& State() {
  static auto* const runtime = new Runtime;
  return *runtime;
}

}  // namespace

int64_t Setting(const char* name, int64_t fallback) {
  const char* text = std::getenv(name);
  return text == nullptr ? fallback : std::strtoll(text, nullptr, 10);
}

bool SettingIs(const char* name, std::string_view value) {
  const char* text = std::getenv(name);
  return text != nullptr && text == value;
}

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
  if (FaultIsDue("hang")) {
    return Enqueue(config.stream, "launch", [] {
      State().hung = true;
      return false;
    });
  }
  return Enqueue(
      config.stream, "launch", [=, kernel = std::move(kernel), faults = FaultIsDue("sticky")] {
        if (faults) State().sticky = cudaErrorIllegalAddress;
        IsCounting() ? CountKernel(grid.x, block.x, kernel) : RunGrid(grid.x, block.x, kernel);
        return true;
      });
}

void Reserve(cudaStream_t stream, bool reserved) { stream->reserved = reserved; }

bool IsDeviceMemory(const void* address, size_t bytes) {
  return Within(State().device, address, bytes);
}

void UseThreadsGpu() {
  Runtime& runtime = State();
  if (runtime.gpu_user != getpid()) {
    runtime.gpu_user = getpid();
    runtime.gpu = threads_gpu;
    if (const char* folder = std::getenv("DOUBLE_TRACE"))
      runtime.trace.open(absl::StrCat(folder, "/gpu-", runtime.gpu, ".trace"));
  }
  Require(threads_gpu == runtime.gpu, "a process makes a context on its own GPU only");
}

int ProcessGpu() { return State().gpu; }

bool FaultIsDue(std::string_view kind) {
  if (!SettingIs("DOUBLE_FAULT", kind) || ProcessGpu() != 1 ||
      State().fault_chances++ < Setting("DOUBLE_FAULT_AFTER", 0))
    return false;
  const char* once = std::getenv("DOUBLE_FAULT_ONCE");
  static const bool kIsOurs = once == nullptr || close(open(once, O_CREAT | O_EXCL, 0600)) == 0;
  return kIsOurs;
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
  threads_gpu = device;
  UseThreadsGpu();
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
  Trace("allocate-device-memory");
  if (bytes > runtime.FreeBytes()) return cudaErrorMemoryAllocation;
  char* first = runtime.arena + runtime.arena_used;
  const size_t footprint = (bytes / kGranule + 2) * kGranule;
  runtime.arena_used += footprint;
  // Bytes of 0xFF are a NaN in every type. The counting mode leaves the pages untouched, since it
  // may allocate a whole card's memory.
  if (!IsCounting()) runtime.AsDevice([&] { std::memset(first, 0xFF, footprint); });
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
  size_t pinned = bytes;
  for (const auto& [first, size] : State().pinned) pinned += size;
  if (std::cmp_greater(pinned, Setting("DOUBLE_PINNABLE", INT64_MAX)))
    return cudaErrorMemoryAllocation;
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
    if (IsCounting())
      Count({.bytes = static_cast<double>(bytes) *
                      (IsDeviceMemory(to, bytes) + IsDeviceMemory(from, bytes))});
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

// Destroying a stream waits for all work. That is stricter than CUDA, where the work would run on,
// and the next cudaFree would wait for it.
cudaError_t cudaStreamSynchronize(cudaStream_t) {
  State().Synchronize();
  return State().sticky;
}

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

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned flags) {
  Trace("allocate");
  *event = new CUevent_st{.timed = (flags & cudaEventDisableTiming) == 0};
  return cudaSuccess;
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  delete event;
  return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  const auto mark = std::make_shared<CUevent_st::Mark>();
  {
    const std::scoped_lock lock(event->mutex);
    event->latest = mark;
  }
  return Enqueue(stream, "record", [mark] {
    mark->when = std::chrono::steady_clock::now();
    return mark->reached = true;
  });
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned) {
  return Enqueue(stream, "follow",
                 [mark = event->Latest()] { return mark == nullptr || mark->reached; });
}

// These two may be called from any thread, and run no work.
cudaError_t cudaEventQuery(cudaEvent_t event) {
  UseThreadsGpu();
  const auto mark = event->Latest();
  return mark == nullptr || mark->reached ? cudaSuccess : cudaErrorNotReady;
}

cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t begin, cudaEvent_t end) {
  UseThreadsGpu();
  const auto first = begin->Latest(), second = end->Latest();
  Require(begin->timed && end->timed && first != nullptr && second != nullptr,
          "only events that were made for timing, and recorded, have a time");
  if (!first->reached || !second->reached) return cudaErrorNotReady;
  *milliseconds = std::chrono::duration<float, std::milli>(second->when - first->when).count();
  return cudaSuccess;
}
