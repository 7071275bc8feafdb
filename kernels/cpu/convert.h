// Addresses of floating-point values whose type is known only at run time, and conversion.
#pragma once

#include <cstddef>
#include <cstdint>

#include "kernels/tensor.h"

namespace lockstep::cpu {

// The top left corner of a row-major block of fp32, fp16 or bf16 values.
class Block {
 public:
  // NOLINTNEXTLINE(google-explicit-constructor): a tensor is a block.
  Block(const Tensor& tensor) : Block(tensor.data(), tensor.dtype(), tensor.cols()) {}
  Block(float* data, int64_t stride) : Block(data, DType::kF32, stride) {}

  explicit operator bool() const { return data_ != nullptr; }

  DType dtype() const { return dtype_; }
  int64_t stride() const { return stride_; }  // The elements from one row to the next.

  template <typename T>
  T* as() const {
    return static_cast<T*>(data_);
  }

  // Returns the block that starts at `row` and `col` of this one. An absent block stays absent.
  [[gnu::always_inline]] Block At(int64_t row, int64_t col = 0) const {
    if (data_ == nullptr) return *this;
    return {as<std::byte>() + (row * stride_ + col) * SizeOf(dtype_), dtype_, stride_};
  }

 private:
  Block(void* data, DType dtype, int64_t stride) : data_(data), dtype_(dtype), stride_(stride) {}

  void* data_;
  DType dtype_;
  int64_t stride_;
};

// to = round(from), on the calling thread.
void Convert(Block from, Block to, int64_t rows, int64_t cols);

}  // namespace lockstep::cpu
