// The threads that run a CPU op, and their scratch memory.
#pragma once

#include <algorithm>
#include <cstdint>
#include <span>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "kernels/tensor.h"

namespace lockstep::cpu {

constexpr int64_t CeilDiv(int64_t a, int64_t b) { return (a + b - 1) / b; }

// Hands out one thread's scratch memory, front to back. Each task starts with all of it.
class Scratch {
 public:
  explicit Scratch(std::span<float> floats) : free_(floats) {}

  // Returns how many floats Take(count) uses up, which is a whole number of cache lines.
  static constexpr int64_t Footprint(int64_t count) { return CeilDiv(count, 16) * 16; }

  float* Take(int64_t count) {
    CHECK_LE(Footprint(count), std::ssize(free_));
    float* taken = free_.data();
    free_ = free_.subspan(Footprint(count));
    return taken;
  }

 private:
  std::span<float> free_;
};

// Runs an op's tasks on OpenMP's threads. It has no lock: the team never changes, each thread has
// its own scratch, and every ForEach returns only when all its tasks are done. One op may use it at
// a time, and the caller owns the workspace.
//
// The order of an op's sums depends on its shapes alone, and no task reads what another writes. So
// which thread runs a task, and how many threads there are, changes no bit.
class Team {
 public:
  Team(int threads, Tensor workspace);

  static int64_t WorkspaceBytes(int threads, int64_t floats_per_thread) {
    return threads * Scratch::Footprint(floats_per_thread) * SizeOf(DType::kF32);
  }

  int threads() const { return threads_; }

  // Fails unless each thread has at least `floats` of scratch.
  absl::Status Require(int64_t floats) const;
  Scratch ScratchOf(int thread) const;

  // Calls `run` for each task, on any thread and in any order.
  void ForEachTask(int64_t tasks, absl::FunctionRef<void(int64_t task, Scratch)> run) const;

  // Cuts [0, size) into ranges of `grain` items, and runs a task for each.
  void ForEachRange(int64_t size, int64_t grain,
                    absl::FunctionRef<void(int64_t first, int64_t count)> run) const;

  // Calls `run` for each row, in tasks that are large enough to be worth handing to a thread.
  void ForEachRow(const Tensor& tensor, absl::FunctionRef<void(int64_t row)> run) const;

  static constexpr int64_t kElementsPerTask = 1 << 15;

 private:
  int threads_;
  float* workspace_;
  int64_t floats_per_thread_;
};

}  // namespace lockstep::cpu
