// A stream to launch on.
#pragma once

#include <cuda_runtime.h>

namespace lockstep::cuda {

// Keeps the first error of the launches on a stream, after which no more are made.
struct Queue {
  cudaStream_t stream = nullptr;
  cudaError_t error = cudaSuccess;
};

}  // namespace lockstep::cuda
