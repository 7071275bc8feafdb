// Matrix products from cuBLASLt.
#pragma once

#include <cublasLt.h>

#include <array>
#include <cstdint>
#include <map>
#include <memory>

#include "absl/status/statusor.h"
#include "kernels/cuda/product.h"
#include "kernels/cuda/queue.h"
#include "kernels/tensor.h"

namespace lockstep::cuda {

// Runs the GEMMs of one stream, which share one workspace. The queue and the workspace must outlive
// it. It is not thread-safe.
class Gemm {
 public:
  static absl::StatusOr<std::unique_ptr<Gemm>> Create(Queue& queue, Tensor workspace);
  ~Gemm();

  // Queues a product. Returns an UnsupportedError, having queued nothing, if cuBLASLt has no
  // algorithm. The caller then does without the epilogue, if there is one.
  absl::Status Run(const Product& product);

 private:
  struct Plan;
  using Key = std::array<int64_t, 18>;

  Gemm(cublasLtHandle_t handle, Queue& queue, Tensor workspace);
  absl::Status MakePlan(const Product& product, Plan& plan) const;

  cublasLtHandle_t handle_;
  Queue& queue_;
  Tensor workspace_;
  std::map<Key, std::unique_ptr<Plan>> plans_;  // The first step makes them all.
};

}  // namespace lockstep::cuda
