// A mode of the doubles in which they compute nothing, and count what each launch would cost a GPU.
#pragma once

#include <cstdint>
#include <functional>

namespace lockstep::doubles {

struct Launch {
  double flops = 0;  // Of matrix products only.
  double bytes = 0;  // Read from and written to device memory. A second read comes from cache.
};

// From now on, every launch is given to `counter` when its turn on its stream comes. Call this
// before anything is allocated.
void StartCounting(std::function<void(const Launch&)> counter);
bool IsCounting();
void Count(const Launch& launch);

// Runs some evenly spaced blocks of one of our kernels, and scales up the distinct bytes that they
// load and store as packs. Single numbers, such as a row's statistics, are not seen.
void CountKernel(unsigned blocks, unsigned threads, const std::function<void()>& kernel);
void NoteAccess(const void* address, int64_t bytes, bool is_write);

inline bool noting_accesses = false;  // True within CountKernel.

}  // namespace lockstep::doubles
