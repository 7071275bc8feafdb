#include "worker/collectives/staged_group.h"

#include <algorithm>
#include <vector>

#include "base/status_macros.h"

namespace lockstep {
namespace {

constexpr int64_t kStagingBytes = 16 << 20;
constexpr int64_t kTransferBytes = 1 << 20;  // The most that one transfer stages at a time.

// Returns up to `count` elements of a tensor from `first` on, and none past its end.
Tensor Piece(const Tensor& tensor, int64_t first, int64_t count) {
  first = std::min(first, tensor.size());
  return tensor.Elements(first, std::min(count, tensor.size() - first));
}

// All operations share one staging buffer. That is safe because the group is used on one stream,
// where a copy into the buffer cannot overtake the last copy out of it. The group reports the
// progress of the host's group, which waits for the device before each exchange.
class StagedGroup final : public Group {
 public:
  StagedGroup(std::unique_ptr<Group> host, Buffer staging)
      : Group(host->axis(), host->tracker()),
        host_(std::move(host)),
        staging_(std::move(staging)) {}

  void AllReduce(Stream& stream, Tensor tensor) override {
    const Tensor staging = Staging(tensor.dtype());
    for (int64_t first = 0; first < tensor.size(); first += staging.size()) {
      const Tensor piece = Piece(tensor, first, staging.size());
      const Tensor staged = staging.Elements(0, piece.size());
      stream.Run(op::Copy{piece, staged});
      host_->AllReduce(stream, staged);
      stream.Run(op::Copy{staged, piece});
    }
  }

  void ReduceScatter(Stream& stream, Tensor tensor) override {
    ByParts(stream, tensor, &Group::ReduceScatter);
  }
  void AllGather(Stream& stream, Tensor tensor) override {
    ByParts(stream, tensor, &Group::AllGather);
  }

  void SendReceive(Stream& stream, std::span<const Transfer> sends,
                   std::span<const Transfer> receives) override {
    CHECK_LE(sends.size() + receives.size(), kStagingBytes / kTransferBytes);
    for (int64_t round = 0;; ++round) {
      staged_.clear();
      const auto piece_of = [&](const Transfer& transfer) {
        const int64_t most = kTransferBytes / SizeOf(transfer.tensor.dtype());
        return Piece(transfer.tensor, round * most, most);
      };
      const auto stage = [&](const Transfer& transfer) {
        const DType dtype = transfer.tensor.dtype();
        staged_.push_back(
            {transfer.peer, Staging(dtype).Elements(staged_.size() * kTransferBytes / SizeOf(dtype),
                                                    piece_of(transfer).size())});
      };
      std::ranges::for_each(sends, stage);
      std::ranges::for_each(receives, stage);
      if (std::ranges::all_of(staged_, [](const Transfer& one) { return one.tensor.size() == 0; }))
        return;

      for (size_t i = 0; i < sends.size(); ++i)
        stream.Run(op::Copy{piece_of(sends[i]), staged_[i].tensor});
      const std::span<const Transfer> incoming = std::span(staged_).subspan(sends.size());
      host_->SendReceive(stream, std::span(staged_).first(sends.size()), incoming);
      for (size_t i = 0; i < receives.size(); ++i)
        stream.Run(op::Copy{incoming[i].tensor, piece_of(receives[i])});
    }
  }

  void Abort() override { host_->Abort(); }

 private:
  Tensor Staging(DType dtype) const {
    return {staging_.get(), dtype, 1, kStagingBytes / SizeOf(dtype)};
  }

  // Runs a reduce-scatter or an all-gather in pieces. Each piece stages the same range of every
  // rank's part, so it is a smaller collective of the same kind.
  void ByParts(Stream& stream, Tensor tensor, void (Group::*collective)(Stream&, Tensor)) {
    const Tensor staging = Staging(tensor.dtype());
    const int64_t most = staging.size() / axis().size;
    for (int64_t first = 0; first < PartOf(tensor, 0).size(); first += most) {
      const auto piece = [&](int index) { return Piece(PartOf(tensor, index), first, most); };
      const Tensor staged = staging.Elements(0, piece(0).size() * axis().size);
      for (int index = 0; index < axis().size; ++index)
        stream.Run(op::Copy{piece(index), PartOf(staged, index)});
      (*host_.*collective)(stream, staged);
      for (int index = 0; index < axis().size; ++index)
        stream.Run(op::Copy{PartOf(staged, index), piece(index)});
    }
  }

  const std::unique_ptr<Group> host_;
  const Buffer staging_;
  std::vector<Transfer> staged_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Group>> StageThroughHost(std::unique_ptr<Group> host,
                                                        Device& device) {
  ASSIGN_OR_RETURN(Buffer staging, device.Allocate(kStagingBytes, Memory::kHost));
  return std::make_unique<StagedGroup>(std::move(host), std::move(staging));
}

}  // namespace lockstep
