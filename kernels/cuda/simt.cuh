// The building blocks of all our kernels: launches, 16-byte accesses, and sums across threads.
//
// Throughout the kernels, a pack is the 8 neighbouring values that a thread handles at once, a
// strip is the 256 columns that a warp handles at once, and a band is a run of neighbouring rows.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <cstdint>
#include <cstring>
#include <type_traits>

#include "kernels/cuda/kernels.h"

// The test harness defines this, to count the bytes that a kernel moves.
#ifndef LOCKSTEP_NOTE_ACCESS
#define LOCKSTEP_NOTE_ACCESS(address, elements, is_write)
#endif

namespace lockstep::cuda {

inline constexpr int kWarp = 32;
inline constexpr int kWarps = 8;  // Every block has this many warps.
inline constexpr int kThreads = kWarp * kWarps;

// Grids are one-dimensional, since only x may exceed 65,535.
template <typename... Parameters>
void LaunchBlocks(Queue& queue, int64_t blocks, void (*kernel)(Parameters...),
                  std::type_identity_t<Parameters>... arguments) {
  if (queue.error != cudaSuccess || blocks == 0) return;
  cudaLaunchConfig_t config = {};
  config.gridDim = dim3(static_cast<unsigned>(blocks));
  config.blockDim = dim3(kThreads);
  config.stream = queue.stream;
  queue.error = blocks > INT32_MAX ? cudaErrorInvalidConfiguration
                                   : cudaLaunchKernelEx(&config, kernel, arguments...);
}

// Calls `visit` with a value of the type behind a floating-point dtype.
template <typename Visit>
void WithType(DType dtype, Visit visit) {
  if (dtype == DType::kF16) return visit(__half());
  if (dtype == DType::kBF16) return visit(__nv_bfloat16());
  visit(0.0F);
}

// Calls `visit` with values of two types: that of `model`, and that of `wide`, which must be either
// the same or fp32.
template <typename Visit>
void WithTypes(DType model, DType wide, Visit visit) {
  WithType(model,
           [&](auto value) { wide == DType::kF32 ? visit(value, 0.0F) : visit(value, value); });
}

template <typename T>
T* As(const Tensor& tensor) {
  return static_cast<T*>(tensor.data());
}

__device__ inline int Lane() { return threadIdx.x % kWarp; }
__device__ inline int Warp() { return threadIdx.x / kWarp; }
__device__ inline int64_t ThreadInGrid() { return int64_t{blockIdx.x} * kThreads + threadIdx.x; }
__device__ inline int64_t WarpInGrid() { return int64_t{blockIdx.x} * kWarps + Warp(); }

// Eight neighbouring values, in fp32. That is one 16-byte access in 16 bits, and two in fp32.
inline constexpr int kPack = 8;
struct Pack {
  float at[kPack];
};

// NOLINTNEXTLINE(bugprone-macro-parentheses): the argument is the name of a new variable.
#define LOCKSTEP_FOR_PACK(i) _Pragma("unroll") for (int i = 0; i < kPack; ++i)

template <typename T>
struct alignas(16) StoredPack {
  T at[kPack];

  __device__ static bool FitsAt(const T* address, int64_t available) {
    return available >= kPack && reinterpret_cast<uintptr_t>(address) % 16 == 0;
  }

  // Packs move as uint4, which makes the compiler use its widest access.
  static constexpr int kAccesses = sizeof(T) * kPack / sizeof(uint4);

  __device__ void LoadFrom(const T* address) {
    uint4 raw[kAccesses];
    for (int i = 0; i < kAccesses; ++i) raw[i] = reinterpret_cast<const uint4*>(address)[i];
    memcpy(static_cast<void*>(at), raw, sizeof raw);
  }
  __device__ void StoreTo(T* address) const {
    uint4 raw[kAccesses];
    memcpy(raw, at, sizeof raw);
    // __stwb is an ordinary write-back store. In some kernels, nvcc would split a plain assignment
    // in four.
    for (int i = 0; i < kAccesses; ++i) __stwb(reinterpret_cast<uint4*>(address) + i, raw[i]);
  }
};

// Loads from column `col` of a row of `width`. Past its end the values are `outside`. A ragged
// end or a misaligned row takes the slow path, so any shape works, and the usual ones are fast.
template <typename T>
__device__ Pack Load(const T* row, int64_t col, int64_t width, float outside = 0) {
  LOCKSTEP_NOTE_ACCESS(row + col, width - col, false);
  Pack pack;
  if (StoredPack<T>::FitsAt(row + col, width - col)) {
    StoredPack<T> stored;
    stored.LoadFrom(row + col);
    LOCKSTEP_FOR_PACK(i) pack.at[i] = static_cast<float>(stored.at[i]);
  } else {
    LOCKSTEP_FOR_PACK(i) pack.at[i] = col + i < width ? static_cast<float>(row[col + i]) : outside;
  }
  return pack;
}

// Rounds and stores a pack at column `col` of a row of `width`, and returns the rounded values.
template <typename T>
__device__ Pack Store(Pack pack, T* row, int64_t col, int64_t width) {
  LOCKSTEP_NOTE_ACCESS(row + col, width - col, true);
  StoredPack<T> stored;
  LOCKSTEP_FOR_PACK(i) stored.at[i] = static_cast<T>(pack.at[i]);
  if (StoredPack<T>::FitsAt(row + col, width - col)) {
    stored.StoreTo(row + col);
  } else {
    LOCKSTEP_FOR_PACK(i) if (col + i < width) row[col + i] = stored.at[i];
  }
  LOCKSTEP_FOR_PACK(i) pack.at[i] = static_cast<float>(stored.at[i]);
  return pack;
}

__device__ inline Pack operator+(Pack a, const Pack& b) {
  LOCKSTEP_FOR_PACK(i) a.at[i] += b.at[i];
  return a;
}

// A norm's gain, which a model may store less an offset.
template <typename T>
struct Gain {
  __device__ Pack At(int64_t col, int64_t width) const {
    Pack gain = Load(stored, col, width);
    LOCKSTEP_FOR_PACK(i) gain.at[i] += offset;
    return gain;
  }

  const T* stored;
  float offset;
};

// gelu(x) is x times this.
__device__ inline float GeluGate(float x) {
  return 1 / (1 + expf(-x * (op::kGeluLinear + op::kGeluCubic * x * x)));
}

__device__ inline float GeluSlope(float x) {
  const float gate = GeluGate(x);
  return gate + x * (gate * (1 - gate) * (op::kGeluLinear + 3 * op::kGeluCubic * x * x));
}

struct Plus {
  template <typename T>
  __device__ T operator()(T a, T b) const {
    return a + b;
  }
};
struct Larger {
  __device__ float operator()(float a, float b) const { return fmaxf(a, b); }
};

// Combines a value over a warp. Every lane must call it, and gets the same bits.
template <typename T, typename Combine = Plus>
__device__ T AcrossWarp(T value, Combine combine = {}) {
  for (int distance = kWarp / 2; distance > 0; distance /= 2)
    value = combine(value, __shfl_xor_sync(0xFFFFFFFF, value, distance));
  return value;
}

// Combines a value over a block. Every thread must call it, and gets the same bits. `staging` is
// shared memory that no other call in the kernel uses, which saves a second barrier.
template <typename T, typename Combine = Plus>
__device__ T AcrossBlock(T value, T (&staging)[kWarps], Combine combine = {}) {
  value = AcrossWarp(value, combine);
  if (Lane() == 0) staging[Warp()] = value;
  __syncthreads();
  value = staging[0];
  for (int warp = 1; warp < kWarps; ++warp) value = combine(value, staging[warp]);
  return value;
}

// A block sums rows over a strip of columns: each lane has a pack of the strip, and the warps take
// turns with the rows. Every thread calls AcrossWarps with its own partial sums, and gets the
// block's total for column threadIdx.x of the strip.
inline constexpr int kStrip = kWarp * kPack;
static_assert(kStrip == kThreads);
using StripStaging = float[kWarps][kStrip + kStrip / kWarp];

__device__ inline float AcrossWarps(const Pack& sum, StripStaging& staging) {
  // One float of padding in 32 keeps both the writes and the reads free of bank conflicts.
  const auto padded = [](int col) { return col + col / kWarp; };
  LOCKSTEP_FOR_PACK(i) staging[Warp()][padded(Lane() * kPack + i)] = sum.at[i];
  __syncthreads();
  float total = 0;
  for (int warp = 0; warp < kWarps; ++warp) total += staging[warp][padded(threadIdx.x)];
  return total;
}

// Adds to one strip of `sums` the rows row_of(0) to row_of(rows - 1).
template <typename Sum, typename RowOf>
__device__ void AddRowsToStrip(int64_t rows, RowOf row_of, int64_t strip, int64_t width, Sum* sums,
                               op::Write write, StripStaging& staging) {
  const int64_t col = strip * kStrip + Lane() * kPack;
  Pack sum = {};
  if (col < width) {
#pragma unroll 4
    for (int64_t row = Warp(); row < rows; row += kWarps) sum = sum + Load(row_of(row), col, width);
  }
  const float total = AcrossWarps(sum, staging);
  if (const int64_t own = strip * kStrip + threadIdx.x; own < width)
    sums[own] =
        static_cast<Sum>(write == op::Write::kAdd ? static_cast<float>(sums[own]) + total : total);
}

}  // namespace lockstep::cuda
