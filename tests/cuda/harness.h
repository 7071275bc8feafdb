// Lets the host compiler build a .cu file as it is. This header is force-included ahead of
// everything else.
#pragma once

// CUDA's headers define these away unless they are already defined. Blocks run one at a time, so a
// static variable is the block's.
#define __shared__ static       // NOLINT(bugprone-reserved-identifier)
#define __launch_bounds__(...)  // NOLINT(bugprone-reserved-identifier)

#include <cuda_runtime.h>

#include <algorithm>
#include <cstring>
#include <source_location>

#include "tests/cuda/counting.h"
#include "tests/cuda/fibers.h"
#include "tests/cuda/runtime_double.h"

#define LOCKSTEP_NOTE_ACCESS(address, elements, is_write)                                        \
  if (lockstep::doubles::noting_accesses)                                                        \
  lockstep::doubles::NoteAccess(address, std::min<int64_t>(elements, kPack) * sizeof *(address), \
                                is_write)

inline const uint3& threadIdx = lockstep::doubles::thread_index;
inline const uint3& blockIdx = lockstep::doubles::block_index;

// NOLINTBEGIN(bugprone-reserved-identifier)
inline void __syncthreads(std::source_location where = std::source_location::current()) {
  lockstep::doubles::Barrier(where);
}

inline void __stwb(uint4* address, uint4 value) { *address = value; }

template <typename T>
T __shfl_xor_sync(unsigned mask, T value, int distance,
                  std::source_location where = std::source_location::current()) {
  static_assert(sizeof value <= sizeof(uint64_t));
  if (mask != 0xFFFFFFFF) lockstep::doubles::Violation("the harness shuffles only whole warps");
  uint64_t bits = 0;
  std::memcpy(&bits, &value, sizeof value);
  bits = lockstep::doubles::Shuffle(bits, distance, where);
  std::memcpy(&value, &bits, sizeof value);
  return value;
}
// NOLINTEND(bugprone-reserved-identifier)

// This overload is a better match than the toolkit's template, which would erase the types that a
// call needs.
template <typename... Parameters>
cudaError_t cudaLaunchKernelEx(cudaLaunchConfig_t* config, void (*kernel)(Parameters...),
                               std::type_identity_t<Parameters>... arguments) {
  static_assert((sizeof(Parameters) + ... + 0) <= 4096, "too much for a kernel's arguments");
  return lockstep::doubles::LaunchKernel(*config, [=] { kernel(arguments...); });
}
