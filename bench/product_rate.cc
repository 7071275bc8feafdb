// Prints the FLOP/s of the innermost product on all cores, with its operands in cache. No step that
// multiplies in fp32 can be faster than its products at this rate.
#include <algorithm>
#include <iostream>
#include <vector>

#include "bench/stopwatch.h"
#include "kernels/cpu/device.h"
#include "kernels/cpu/multiply.h"

namespace lockstep::cpu {
namespace {

constexpr int64_t kRows = 48, kCols = 128, kDepth = 256, kRepeats = 100;

double Rate() {
  const int threads = UsableCores();
  const int64_t tasks = int64_t{200} * threads;
  const int64_t bytes = Team::WorkspaceBytes(threads, 1 << 16);
  const Buffer memory = NewDevice(threads)->Allocate(bytes, Memory::kDevice).value();
  std::fill_n(static_cast<float*>(memory.get()), bytes / sizeof(float), 0.01F);
  const Team team(threads, {memory.get(), DType::kByte, 1, bytes});
  Stopwatch watch;
  team.ForEachTask(tasks, [](int64_t, Scratch scratch) {
    const Product product = {{TakeBlock(scratch, kRows, kDepth)},
                             Panels::Take(scratch, kDepth, kCols),
                             TakeBlock(scratch, kRows, kCols),
                             kRows,
                             kCols,
                             kDepth};
    for (int repeat = 0; repeat < kRepeats; ++repeat) Multiply(product);
  });
  return 2.0 * kRows * kCols * kDepth * kRepeats * tasks / watch.Lap();
}

}  // namespace
}  // namespace lockstep::cpu

int main() { std::cout << lockstep::cpu::Rate() << "\n"; }
