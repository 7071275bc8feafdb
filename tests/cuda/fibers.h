// Runs a kernel's grid on the host: one block at a time, with a fiber for each thread.
#pragma once

#include <vector_types.h>

#include <cstdint>
#include <functional>
#include <source_location>

namespace lockstep::doubles {

// Each warp runs alone for as long as it can, so a missing barrier shows as a stale read. Which
// ones show depends on the order of blocks, warps and lanes.
enum class ThreadOrder : uint8_t { kForward, kReverse, kShuffled };
inline ThreadOrder thread_order = ThreadOrder::kShuffled;

inline uint3 thread_index;
inline uint3 block_index;

// Runs a kernel's blocks. With a `spacing` above 1, it runs only the middle one of every `spacing`
// blocks, as a sample.
void RunGrid(unsigned blocks, unsigned threads, const std::function<void()>& kernel,
             unsigned spacing = 1);

// Kernels call these two for __syncthreads and __shfl_xor_sync. All threads of the block, or all
// lanes of the warp, must come to the same line: that is stricter than hardware, which excuses
// those that have returned.
void Barrier(std::source_location where);
uint64_t Shuffle(uint64_t value, int distance, std::source_location where);

}  // namespace lockstep::doubles
