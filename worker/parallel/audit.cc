#include "worker/parallel/audit.h"

#include <algorithm>
#include <array>

#include "absl/crc/crc32c.h"
#include "absl/time/clock.h"
#include "base/random.h"
#include "base/status_macros.h"

namespace lockstep {

Audit::Audit(const ModelState& state, absl::Duration timeout, MemoryPlan& plan)
    : state_(state), timeout_(timeout) {
  plan.Add(staging_, DType::kByte, 1, 1 << 20, Use::kHost);
}

absl::Status Audit::AddDigests(Stream& stream, v1::Vote& vote) const {
  std::vector<Role> stored;
  for (const ModelState::StoredRole& one : state_.stored_roles()) stored.push_back(one.role);
  for (int unit = 0; unit < state_.units(); ++unit) {
    RETURN_IF_ERROR(AddDigests(std::array{Role::kWeights}, unit, stream, vote));
    RETURN_IF_ERROR(AddDigests(std::array{Role::kFrozenWeights}, unit, stream, vote));
    RETURN_IF_ERROR(AddDigests(stored, unit, stream, vote));
  }
  return absl::OkStatus();
}

absl::Status Audit::AddDigests(std::span<const Role> roles, int unit, Stream& stream,
                               v1::Vote& vote) const {
  const Position& position = state_.position();
  const Role first_role = roles.front();
  const bool sharded = state_.IsSharded(first_role);
  const ModelState::Contents& contents = state_.InKept(first_role, unit);
  for (size_t i = 0; i < contents.parameters.size(); ++i) {
    const Parameter& parameter = *contents.parameters[i];
    const op::Segment& segment = contents.segments[i];
    const int replicas = sharded ? position.copy.size : position.data.size;
    const bool has_copies = replicas > 1 || parameter.copies > 1 || parameter.mirrored;
    if (!has_copies) continue;
    ASSIGN_OR_RETURN(const uint32_t checksum, Checksum(roles, unit, segment, stream));

    // `part` is a hash that is equal on two ranks exactly if they checked the same elements.
    const int64_t buffer_start = sharded ? state_.GroupOf(first_role, unit).shard.first : 0;
    v1::Digest& digest = *vote.add_digests();
    digest.set_tensor(parameter.id);
    digest.set_part(RandomKey(static_cast<int>(first_role))
                        .For(position.tensor.index / parameter.copies)
                        .For(buffer_start + segment.offset - parameter.offset)
                        .Bits(segment.size));
    digest.set_crc32c(checksum);
  }
  return absl::OkStatus();
}

absl::StatusOr<uint32_t> Audit::Checksum(std::span<const Role> roles, int unit, op::Segment segment,
                                         Stream& stream) const {
  absl::crc32c_t crc{0};
  for (const Role role : roles) {
    for (int64_t done = 0; done < segment.size;) {
      const Tensor rest =
          state_.Kept(role, unit).Elements(segment.offset + done, segment.size - done);
      ASSIGN_OR_RETURN(const Tensor staged, Download(rest, stream));
      const std::span<char> bytes = HostValues<char>(staged);
      crc = absl::ExtendCrc32c(crc, {bytes.data(), bytes.size()});
      done += staged.size();
    }
  }
  return static_cast<uint32_t>(crc);
}

// The bit must be in something that has a copy to compare with. In a single ZeRO group the master
// weights have none, but at stages 1 and 2 the weights do.
absl::Status Audit::FlipBit(const std::string& tensor, Stream& stream) const {
  const Role role = state_.position().zero == 0 ? Role::kMaster : Role::kWeights;
  for (int unit = 0; unit < state_.units(); ++unit) {
    const ModelState::Contents& contents = state_.InKept(role, unit);
    const auto found = std::ranges::find(contents.parameters, tensor, &Parameter::name);
    if (found == contents.parameters.end()) continue;
    const Tensor value =
        state_.Kept(role, unit)
            .Elements(contents.segments[found - contents.parameters.begin()].offset, 1);
    ASSIGN_OR_RETURN(const Tensor staged, Download(value, stream));
    HostValues<uint8_t>(staged)[staged.bytes() - 2] ^= 1;
    stream.Run(op::Copy{staged, value});
  }
  return stream.Wait(absl::Now() + timeout_);
}

absl::StatusOr<Tensor> Audit::Download(Tensor values, Stream& stream) const {
  const Tensor staged(staging_.data(), values.dtype(), 1,
                      std::min(values.size(), staging_.bytes() / SizeOf(values.dtype())));
  stream.Run(op::Copy{values.Elements(0, staged.size()), staged});
  RETURN_IF_ERROR(stream.Wait(absl::Now() + timeout_));
  return staged;
}

}  // namespace lockstep
