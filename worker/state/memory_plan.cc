#include "worker/state/memory_plan.h"

#include "absl/strings/str_format.h"
#include "base/error.h"
#include "kernels/errors.h"

namespace lockstep {
namespace {

int64_t Footprint(const Tensor& tensor) {
  return (tensor.bytes() + kAlignment - 1) / kAlignment * kAlignment;
}

}  // namespace

void MemoryPlan::Add(Tensor& tensor, DType dtype, int64_t rows, int64_t cols, Use use) {
  tensor = Tensor(nullptr, dtype, rows, cols);
  Pool& on_device = use < Use::kActivations ? state_ : device_;
  Place(tensor, use == Use::kHost ? host_ : on_device, use);
}

void MemoryPlan::AddPageable(Tensor& tensor, DType dtype, int64_t rows, int64_t cols) {
  tensor = Tensor(nullptr, dtype, rows, cols);
  Place(tensor, pageable_, Use::kHost);
}

void MemoryPlan::Place(Tensor& tensor, Pool& pool, Use use) {
  pool.tensors.push_back(&tensor);
  pool.bytes += Footprint(tensor);
  inventory_[use] += Footprint(tensor);
}

absl::Status MemoryPlan::Allocate(Device& device, Buffer state) {
  state_.buffer = std::move(state);
  for (Pool* pool : {&state_, &device_, &host_, &pageable_}) {
    const bool host = pool->memory != Memory::kDevice;
    const int64_t bytes = host ? inventory_[Use::kHost] : inventory_.on_device();
    absl::StatusOr<Buffer> buffer =
        pool->buffer != nullptr ? pool->buffer : device.Allocate(pool->bytes, pool->memory);
    if (IsOutOfMemory(buffer.status())) {
      const std::string what = absl::StrFormat("this rank needs %.2f GiB of %s memory on %s: %s",
                                               bytes * 0x1p-30, host ? "host" : "device",
                                               device.Description(), buffer.status().message());
      if (!host && !device.IsHost() && bytes <= device.MemoryBytes()) {
        return OutOfMemoryError(what +
                                ". End the other processes that hold it: nvidia-smi lists them.");
      }
      return BadInput(what,
                      ". Lower batch.micro, or shard more: `lockstep plan JOB --devices N --memory "
                      "SIZE` lists the layouts that fit.");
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
