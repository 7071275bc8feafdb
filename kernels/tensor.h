// A view of device memory.
#pragma once

#include <cstddef>
#include <cstdint>

#include "absl/log/check.h"

namespace lockstep {

enum class DType : uint8_t { kF32, kF16, kBF16, kF64, kI32, kByte };

constexpr int64_t SizeOf(DType dtype) {
  switch (dtype) {
    case DType::kByte:
      return 1;
    case DType::kF16:
    case DType::kBF16:
      return 2;
    case DType::kF32:
    case DType::kI32:
      return 4;
    case DType::kF64:
      return 8;
  }
  return 0;
}

// A dense row-major matrix that does not own its memory. A vector is one row. Only kernels and
// transports look behind data(), and they may assume no more than the alignment of one element.
// A default-constructed tensor is absent, which is how an op's optional inputs are left out.
class Tensor {
 public:
  Tensor() = default;
  Tensor(void* data, DType dtype, int64_t rows, int64_t cols)
      : data_(static_cast<std::byte*>(data)), dtype_(dtype), rows_(rows), cols_(cols) {}

  explicit operator bool() const { return data_ != nullptr; }

  void* data() const { return data_; }
  DType dtype() const { return dtype_; }
  int64_t rows() const { return rows_; }
  int64_t cols() const { return cols_; }
  int64_t size() const { return rows_ * cols_; }
  int64_t bytes() const { return size() * SizeOf(dtype_); }

  // Returns the matrix that starts `offset` elements into this one.
  Tensor View(int64_t offset, int64_t rows, int64_t cols) const {
    CHECK(offset >= 0 && rows >= 0 && cols >= 0 && offset + rows * cols <= size());
    return {data_ + offset * SizeOf(dtype_), dtype_, rows, cols};
  }
  Tensor Rows(int64_t first, int64_t count) const { return View(first * cols_, count, cols_); }
  Tensor Elements(int64_t first, int64_t count) const { return View(first, 1, count); }

 private:
  std::byte* data_ = nullptr;
  DType dtype_ = DType::kF32;
  int64_t rows_ = 0;
  int64_t cols_ = 0;
};

}  // namespace lockstep
