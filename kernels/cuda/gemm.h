// Matrix products from cuBLASLt.
#pragma once

#include <cublasLt.h>

#include <array>
#include <cstdint>
#include <map>
#include <memory>

#include "absl/status/statusor.h"
#include "kernels/tensor.h"

namespace lockstep::cuda {

// A batch of row-major matrices. Strides are in elements.
struct Operand {
  void* data = nullptr;
  DType dtype = DType::kF32;
  int64_t row_stride = 0;
  int64_t batch_stride = 0;
  bool transposed = false;

  static Operand Of(const Tensor& tensor, bool transposed = false) {
    return {tensor.data(), tensor.dtype(), tensor.cols(), 0, transposed};
  }
};

// c[m, n] = round(alpha a[m, k] b[k, n] + beta c + bias[n]), accumulated in fp32 and never in TF32.
// `c` is of the factors' type, or fp32.
struct Product {
  Operand a, b, c;
  int64_t m = 0, n = 0, k = 0;
  int64_t batch = 1;
  float alpha = 1;
  float beta = 0;
  const void* bias = nullptr;
};

// For one stream, whose products share one workspace.
class Gemm {
 public:
  static absl::StatusOr<std::unique_ptr<Gemm>> Create(cudaStream_t stream, Tensor workspace);
  ~Gemm();

  // Fails with UNIMPLEMENTED, having queued nothing, if cuBLASLt has no algorithm.
  absl::Status Run(const Product& product);

 private:
  struct Plan;
  using Key = std::array<int64_t, 17>;

  Gemm(cublasLtHandle_t handle, cudaStream_t stream, Tensor workspace);
  absl::Status MakePlan(const Product& product, Plan& plan) const;

  cublasLtHandle_t handle_;
  cudaStream_t stream_;
  Tensor workspace_;
  std::map<Key, std::unique_ptr<Plan>> plans_;  // All made in the first step.
};

}  // namespace lockstep::cuda
