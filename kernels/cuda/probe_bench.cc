#include "kernels/cuda/probe_bench.h"

#include <cstring>
#include <limits>

#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "kernels/errors.h"

namespace lockstep::cuda {
namespace {

// The first launch of a kernel may have to compile it from PTX.
constexpr absl::Duration kPatience = absl::Minutes(5);

}  // namespace

ProbeBench::ProbeBench(Device& device, const Workload& workload)
    : device_(device), dtype_(workload.dtype) {
  const Tensor workspace =
      Allocate(DType::kByte, 1, device.WorkspaceBytes(workload), Memory::kDevice);
  if (!status_.ok()) return;
  absl::StatusOr<std::unique_ptr<Stream>> stream = device.NewStream(workspace);
  status_ = stream.status();
  if (stream.ok()) stream_ = *std::move(stream);
}

Tensor ProbeBench::Put(const std::vector<float>& values, int64_t cols) {
  const int64_t rows = std::ssize(values) / cols;
  const Tensor rounded = Allocate(dtype_, rows, cols, Memory::kDevice);
  Run(op::Cast{Upload(values.data(), DType::kF32, rows, cols), rounded});
  return rounded;
}

Tensor ProbeBench::PutIntegers(const std::vector<int32_t>& values) {
  return Upload(values.data(), DType::kI32, 1, std::ssize(values));
}

Tensor ProbeBench::Output(int64_t rows, int64_t cols, DType dtype) {
  const Tensor output = Allocate(dtype, rows, cols, Memory::kDevice);
  Run(op::Fill{output, std::numeric_limits<float>::quiet_NaN()});
  return output;
}

void ProbeBench::Run(const Op& op) {
  if (status_.ok()) stream_->Run(op);
}

std::vector<float> ProbeBench::Get(const Tensor& tensor) {
  const Tensor wide = Allocate(DType::kF32, 1, tensor.size(), Memory::kDevice);
  const Tensor host = Allocate(DType::kF32, 1, tensor.size(), Memory::kHost);
  Run(op::Cast{tensor, wide});
  Run(op::Copy{wide, host});
  if (status_.ok()) status_ = stream_->Wait(absl::Now() + kPatience);
  std::vector<float> values(tensor.size());
  if (status_.ok()) std::memcpy(values.data(), host.data(), host.bytes());
  return values;
}

absl::Status ProbeBench::status() const {
  if (!IsOutOfMemory(status_)) return status_;
  return UnsupportedError(absl::StrCat("the GPU has no room for a probe: ", status_.message()));
}

Tensor ProbeBench::Allocate(DType dtype, int64_t rows, int64_t cols, Memory memory) {
  if (status_.ok()) {
    absl::StatusOr<Buffer> buffer = device_.Allocate(rows * cols * SizeOf(dtype), memory);
    status_ = buffer.status();
    if (buffer.ok()) buffers_.push_back(*std::move(buffer));
  }
  return {status_.ok() ? buffers_.back().get() : nullptr, dtype, rows, cols};
}

Tensor ProbeBench::Upload(const void* values, DType dtype, int64_t rows, int64_t cols) {
  const Tensor host = Allocate(dtype, rows, cols, Memory::kHost);
  const Tensor tensor = Allocate(dtype, rows, cols, Memory::kDevice);
  if (status_.ok()) std::memcpy(host.data(), values, host.bytes());
  Run(op::Copy{host, tensor});
  return tensor;
}

}  // namespace lockstep::cuda
