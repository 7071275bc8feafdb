// A strict stand-in for the CUDA runtime, and what the other doubles need of it.
//
// Device memory starts as garbage, and faults if the host touches it. Work on a stream is only
// queued until someone polls, and other streams then run as early or as late as events allow. Calls
// that block without a deadline are not defined at all, so they fail to link.
//
// Environment variables describe the machine and its faults:
//   DOUBLE_GPUS, DOUBLE_ARCHITECTURE, DOUBLE_MEMORY   4 GPUs of sm_90, with 2^32 bytes each
//   DOUBLE_TAKEN                       how many of those bytes another process holds
//   DOUBLE_PINNABLE                    how many bytes of host memory a process may pin
//   DOUBLE_FAULT, DOUBLE_FAULT_AFTER   befalls GPU 1 after that many chances: `sticky` or `hang` in
//                                      a launch, and those that the other doubles list
//   DOUBLE_FAULT_ONCE                  a file to create, so that it befalls only one process
//   DOUBLE_TRACE                       a folder for gpu-N.trace, with a line for each call
#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>
#include <cstdint>
#include <functional>
#include <string>
#include <string_view>

namespace lockstep::doubles {

// Says which rule was broken, and aborts.
[[noreturn]] void Violation(std::string_view rule);

inline void Require(bool holds, std::string_view rule) {
  if (!holds) Violation(rule);
}

// A piece of work on a stream. It returns false while it is blocked, and is then called again
// later.
using Task = std::function<bool()>;
cudaError_t Enqueue(cudaStream_t stream, std::string_view name, Task task);

cudaError_t LaunchKernel(const cudaLaunchConfig_t& config, std::function<void()> kernel);

// While NCCL has yet to put an operation on a stream, nothing else may go there.
void Reserve(cudaStream_t stream, bool reserved);

// Whether the bytes lie within one live allocation on the device.
bool IsDeviceMemory(const void* address, size_t bytes);

// As in CUDA, each thread has a current GPU, which starts as 0, and using it makes a context there.
// That takes memory from whichever rank has that GPU, so a process may use only one.
void UseThreadsGpu();
int ProcessGpu();

int64_t Setting(const char* name, int64_t fallback);
bool SettingIs(const char* name, std::string_view value);
bool FaultIsDue(std::string_view kind);  // Each call counts towards DOUBLE_FAULT_AFTER.
void Trace(std::string_view name, cudaStream_t stream = nullptr);

}  // namespace lockstep::doubles
