// All of a rank's buffers, listed before step 1 and then allocated at once.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "absl/status/status.h"
#include "kernels/device.h"

namespace lockstep {

class MemoryPlan {
 public:
  // Allocate() will point `tensor` at its memory, so it must not move before then.
  void Add(Tensor& tensor, DType dtype, int64_t rows, int64_t cols,
           Memory memory = Memory::kDevice);

  // The tensors are valid for as long as the plan lives.
  absl::Status Allocate(Device& device);

 private:
  struct Pool {
    std::vector<Tensor*> tensors;
    int64_t bytes = 0;
    Buffer buffer;
  };

  Pool device_;
  Pool host_;
};

// The elements of a tensor in host memory.
template <typename T>
std::span<T> HostValues(const Tensor& tensor) {
  return {static_cast<T*>(tensor.data()), static_cast<size_t>(tensor.bytes()) / sizeof(T)};
}

}  // namespace lockstep
