// The description of a matrix product.
#pragma once

#include <cstdint>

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

// What is done to a product before it is rounded and stored. It saves a pass over memory.
enum class Epilogue : uint8_t {
  kNone,
  kBias,          // c = product + bias
  kBiasGelu,      // gelu_input = product + bias, and c = gelu of that
  kGeluGradient,  // c = product * gelu'(gelu_input)
};

// c[m, n] = round(alpha a[m, k] b[k, n] + beta c), accumulated in fp32 and never in TF32. `c` is of
// the factors' type, or fp32.
struct Product {
  Operand a, b, c;
  int64_t m = 0, n = 0, k = 0;
  int64_t batch = 1;
  float alpha = 1;
  float beta = 0;
  Epilogue epilogue = Epilogue::kNone;
  const void* bias = nullptr;  // [n]
  void* gelu_input = nullptr;  // Laid out as `c` is.
  // On Hopper, a cuBLASLt that can see that beta is 1 rounds the product before it adds `c`. To
  // prevent that, point this at a 1 in device memory, which then serves as both alpha and beta.
  const float* hidden_one = nullptr;
};

}  // namespace lockstep::cuda
