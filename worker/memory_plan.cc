#include "worker/memory_plan.h"

#include "absl/strings/str_format.h"
#include "base/exit_code.h"

namespace lockstep {
namespace {

int64_t Footprint(const Tensor& tensor) {
  return (tensor.bytes() + kAlignment - 1) / kAlignment * kAlignment;
}

}  // namespace

void MemoryPlan::Add(Tensor& tensor, DType dtype, int64_t rows, int64_t cols, Memory memory) {
  Pool& pool = memory == Memory::kDevice ? device_ : host_;
  tensor = Tensor(nullptr, dtype, rows, cols);
  pool.tensors.push_back(&tensor);
  pool.bytes += Footprint(tensor);
}

absl::Status MemoryPlan::Allocate(Device& device) {
  for (const auto& [pool, memory] :
       {std::pair(&device_, Memory::kDevice), {&host_, Memory::kHost}}) {
    absl::StatusOr<Buffer> buffer = device.Allocate(pool->bytes, memory);
    if (absl::IsResourceExhausted(buffer.status())) {
      return BadInput(
          absl::StrFormat("this rank needs %.2f GiB of %s memory on %s: %s. Lower batch.micro or "
                          "data.sequence_length, "
                          "raise parallel.tensor, or set gradient_dtype to model.",
                          pool->bytes * 0x1p-30, memory == Memory::kHost ? "host" : "device",
                          device.Description(), buffer.status().message()));
    }
    if (!buffer.ok()) return buffer.status();
    pool->buffer = *std::move(buffer);
    auto* next = static_cast<std::byte*>(pool->buffer.get());
    for (Tensor* tensor : pool->tensors) {
      *tensor = Tensor(next, tensor->dtype(), tensor->rows(), tensor->cols());
      next += Footprint(*tensor);
    }
  }
  return absl::OkStatus();
}

}  // namespace lockstep
