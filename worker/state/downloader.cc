#include "worker/state/downloader.h"

#include <algorithm>
#include <cstring>

#include "absl/time/clock.h"
#include "base/status_macros.h"

namespace lockstep {
namespace {

// A piece of 4 MiB takes far longer to cross the bus than a launch and a wait do, and it still fits
// in the host's cache.
constexpr int64_t kPieceElements = 1 << 20;

}  // namespace

Downloader::Downloader(int64_t largest, MemoryPlan& plan) {
  for (Tensor& buffer : staging_)
    plan.Add(buffer, DType::kF32, 1, std::clamp<int64_t>(largest, 1, kPieceElements), Use::kHost);
}

absl::Status Downloader::Copy(Tensor from, Tensor to, Stream& stream,
                              absl::Duration timeout) const {
  const int64_t most = staging_[0].size();
  const int64_t pieces = (from.size() + most - 1) / most;
  const auto piece = [&](const Tensor& whole, int64_t index) {
    return whole.Elements(index * most, std::min(most, whole.size() - index * most));
  };
  for (int64_t index = 0; index <= pieces; ++index) {
    if (index < pieces) {
      const Tensor leaving = piece(from, index);
      stream.Run(op::Copy{leaving, staging_[index % 2].Elements(0, leaving.size())});
    }
    if (index > 0) {
      const Tensor arrived = piece(to, index - 1);
      std::memcpy(arrived.data(), staging_[(index - 1) % 2].data(), arrived.bytes());
    }
    RETURN_IF_ERROR(stream.Wait(absl::Now() + timeout));
  }
  return absl::OkStatus();
}

}  // namespace lockstep
