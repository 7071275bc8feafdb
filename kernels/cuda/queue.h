// What the host code of the CUDA ops shares: a stream to launch on, and the carving of workspace.
#pragma once

#include <cuda_runtime.h>

#include <cstddef>
#include <cstdint>

#include "kernels/tensor.h"

namespace lockstep::cuda {

constexpr int64_t CeilDiv(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t RoundUp(int64_t a, int64_t b) { return CeilDiv(a, b) * b; }

// Lays tensors out in a workspace, front to back. With none, it only measures.
class Carver {
 public:
  explicit Carver(void* workspace = nullptr) : workspace_(static_cast<std::byte*>(workspace)) {}

  Tensor Take(DType dtype, int64_t rows, int64_t cols) {
    const Tensor taken(workspace_ == nullptr ? nullptr : workspace_ + bytes_, dtype, rows, cols);
    bytes_ += RoundUp(taken.bytes(), 256);
    return taken;
  }

  int64_t bytes() const { return bytes_; }

 private:
  std::byte* workspace_;
  int64_t bytes_ = 0;
};

// Keeps the first error of the launches on a stream, after which no more are made.
struct Queue {
  cudaStream_t stream = nullptr;
  cudaError_t error = cudaSuccess;
};

}  // namespace lockstep::cuda
