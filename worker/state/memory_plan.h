// All of a rank's buffers, listed before step 1 and then allocated at once.
#pragma once

#include <array>
#include <cstdint>
#include <numeric>
#include <span>
#include <vector>

#include "absl/status/status.h"
#include "kernels/device.h"

namespace lockstep {

// What a tensor is for. The last is in host memory, and all others are on the device.
enum class Use : uint8_t {
  kWeights,
  kGradients,
  kMaster,
  kOptimizer,
  kActivations,
  kBuffers,
  kHost
};

// How many bytes a rank needs, by use.
class Inventory {
 public:
  int64_t& operator[](Use use) { return bytes_[static_cast<int>(use)]; }
  int64_t operator[](Use use) const { return bytes_[static_cast<int>(use)]; }

  int64_t model_state() const { return Before(Use::kActivations); }
  int64_t on_device() const { return Before(Use::kHost); }
  int64_t total() const { return on_device() + (*this)[Use::kHost]; }

 private:
  int64_t Before(Use end) const {
    return std::accumulate(bytes_.begin(), bytes_.begin() + static_cast<int>(end), int64_t{0});
  }

  std::array<int64_t, 7> bytes_ = {};
};

// Each part of the trainer lists its tensors here as it is built. `lockstep plan` reads the same
// list without allocating it, so its figures are exact.
class MemoryPlan {
 public:
  // Allocate() will point `tensor` at its memory, so it must not move before then.
  void Add(Tensor& tensor, DType dtype, int64_t rows, int64_t cols, Use use = Use::kBuffers);
  // The same for Memory::kPageable, which counts as Use::kHost.
  void AddPageable(Tensor& tensor, DType dtype, int64_t rows, int64_t cols);

  const Inventory& inventory() const { return inventory_; }

  // The tensors are valid for as long as the plan lives.
  // `state`, if not null, is state_memory() of an earlier plan for the same part of the state. It
  // is taken over with its contents.
  absl::Status Allocate(Device& device, Buffer state = nullptr);

  // The weights, gradients and optimizer's state have an allocation of their own.
  const Buffer& state_memory() const { return state_.buffer; }

 private:
  struct Pool {
    Memory memory;
    std::vector<Tensor*> tensors;
    int64_t bytes = 0;
    Buffer buffer;
  };

  void Place(Tensor& tensor, Pool& pool, Use use);

  Pool state_ = {Memory::kDevice};
  Pool device_ = {Memory::kDevice};
  Pool host_ = {Memory::kHost};
  Pool pageable_ = {Memory::kPageable};
  Inventory inventory_;
};

// The elements of a tensor in host memory.
template <typename T>
std::span<T> HostValues(const Tensor& tensor) {
  return {static_cast<T*>(tensor.data()), static_cast<size_t>(tensor.bytes()) / sizeof(T)};
}

}  // namespace lockstep
