// A stream and some tensors for a probe, with their values in fp32 on the host.
#pragma once

#include <algorithm>
#include <cmath>
#include <memory>
#include <vector>

#include "absl/status/status.h"
#include "kernels/device.h"

namespace lockstep::cuda {

// As on a stream, the first error sticks, and later calls do nothing.
class ProbeBench {
 public:
  ProbeBench(Device& device, const Workload& workload);

  Tensor Put(const std::vector<float>& values, int64_t cols);  // Rounded to model precision.
  Tensor PutIntegers(const std::vector<int32_t>& values);
  // Returns a tensor full of NaN, so that an element that an op skips shows.
  Tensor Output(int64_t rows, int64_t cols, DType dtype);
  Tensor Output(int64_t rows, int64_t cols) { return Output(rows, cols, dtype_); }

  void Run(const Op& op);
  std::vector<float> Get(const Tensor& tensor);

  // Returns the first error. A lack of memory becomes an UnsupportedError, since the plain path may
  // still fit.
  absl::Status status() const;

 private:
  Tensor Allocate(DType dtype, int64_t rows, int64_t cols, Memory memory);
  Tensor Upload(const void* values, DType dtype, int64_t rows, int64_t cols);

  Device& device_;
  const DType dtype_;
  absl::Status status_;
  std::vector<Buffer> buffers_;
  std::unique_ptr<Stream> stream_;
};

// Returns the largest relative error of rounding once to a 16-bit type.
constexpr float RoundoffOf(DType dtype) { return dtype == DType::kF16 ? 0x1p-11F : 0x1p-8F; }

inline bool AllFinite(const std::vector<float>& values) {
  return std::ranges::all_of(values, [](float value) { return std::isfinite(value); });
}

}  // namespace lockstep::cuda
