#include "worker/state/kept_state.h"

#include <algorithm>
#include <utility>

#include "absl/crc/crc32c.h"
#include "absl/time/clock.h"
#include "base/status_macros.h"

namespace lockstep {
namespace {

constexpr int64_t kStagingBytes = 4 << 20;

// Shows the program a device's memory: in place on the host, and else through a pinned buffer.
class HostReader {
 public:
  static absl::StatusOr<HostReader> Open(Device& device, absl::Duration timeout) {
    HostReader reader;
    reader.timeout_ = timeout;
    if (device.IsHost()) return reader;
    ASSIGN_OR_RETURN(reader.staging_, device.Allocate(kStagingBytes, Memory::kHost));
    ASSIGN_OR_RETURN(reader.stream_, device.NewSideStream());
    return reader;
  }

  // Gives `take` all of the tensor's bytes, in order.
  absl::Status Read(Tensor tensor, absl::FunctionRef<void(std::string_view)> take) const {
    const int64_t most = kStagingBytes / SizeOf(tensor.dtype());
    for (int64_t first = 0; first < tensor.size(); first += most) {
      Tensor piece = tensor.Elements(first, std::min(most, tensor.size() - first));
      if (stream_ != nullptr) {
        const Tensor staged(staging_.get(), piece.dtype(), 1, piece.size());
        stream_->Run(op::Copy{std::exchange(piece, staged), staged});
        RETURN_IF_ERROR(stream_->Wait(absl::Now() + timeout_));
      }
      const std::span<char> bytes = HostValues<char>(piece);
      take({bytes.data(), bytes.size()});
    }
    return absl::OkStatus();
  }

 private:
  absl::Duration timeout_;
  Buffer staging_;
  std::unique_ptr<Stream> stream_;
};

}  // namespace

KeptState::KeptState(const ModelState& state, Buffer memory, std::shared_ptr<Device> device,
                     Architecture model, absl::Duration timeout)
    : device_(std::move(device)),
      memory_(std::move(memory)),
      model_(std::move(model)),
      position_(state.position()),
      roles_(state.stored_roles()),
      essentials_(state.Essentials()),
      timeout_(timeout) {}

absl::StatusOr<uint32_t> KeptState::Checksum() const {
  ASSIGN_OR_RETURN(const HostReader reader, HostReader::Open(*device_, timeout_));
  absl::crc32c_t crc{0};
  for (const Tensor& shard : essentials_) {
    RETURN_IF_ERROR(
        reader.Read(shard, [&](std::string_view bytes) { crc = absl::ExtendCrc32c(crc, bytes); }));
  }
  return static_cast<uint32_t>(crc);
}

absl::StatusOr<v1::Shard> KeptState::Save(Storage& storage, const std::filesystem::path& file,
                                          Axis copy, Interrupted interrupted) const {
  Position writer = position_;
  writer.copy = copy;
  const ParameterTable table = MakeParameterTable(model_, writer);
  ASSIGN_OR_RETURN(const HostReader reader, HostReader::Open(*device_, timeout_));
  const auto read = [&](size_t essential, Range elements, std::string& bytes) {
    return reader.Read(essentials_[essential].Elements(elements.first, elements.count),
                       [&](std::string_view row) { bytes.append(row); });
  };
  return CommitShard(storage, file,
                     WriteShard(storage, file, ListOwnedPieces(table, roles_), read, interrupted),
                     interrupted);
}

}  // namespace lockstep
