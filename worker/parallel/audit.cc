#include "worker/parallel/audit.h"

#include <algorithm>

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
  for (int unit = 0; unit < state_.units(); ++unit) {
    RETURN_IF_ERROR(AddDigests({Role::kWeights}, unit, stream, vote));
    RETURN_IF_ERROR(
        AddDigests({Role::kMaster, Role::kFirstMoment, Role::kSecondMoment}, unit, stream, vote));
  }
  return absl::OkStatus();
}

absl::Status Audit::AddDigests(std::initializer_list<Role> roles, int unit, Stream& stream,
                               v1::Vote& vote) const {
  const Position& position = state_.position();
  const Role first_role = *roles.begin();
  const bool sharded = state_.IsSharded(first_role);
  const ModelState::Contents& contents = KeptContents(first_role, unit);
  for (size_t i = 0; i < contents.parameters.size(); ++i) {
    const Parameter& parameter = *contents.parameters[i];
    const op::Segment& segment = contents.segments[i];
    const bool has_copies =
        (!sharded && position.data.size > 1) || parameter.copies > 1 || parameter.mirrored;
    if (!has_copies) continue;
    absl::crc32c_t crc{0};
    for (const Role role : roles) {
      for (int64_t done = 0; done < segment.size;) {
        ASSIGN_OR_RETURN(
            const Tensor staged,
            Download(state_.Kept(role, unit).Elements(segment.offset + done, segment.size - done),
                     stream));
        crc = absl::ExtendCrc32c(
            crc, {HostValues<char>(staged).data(), HostValues<char>(staged).size()});
        done += staged.size();
      }
    }
    const int64_t start =
        (sharded ? state_.table()[unit].shard.first : 0) + segment.offset - parameter.offset;
    v1::Digest& digest = *vote.add_digests();
    digest.set_tensor(parameter.id);
    digest.set_part(RandomKey(static_cast<int>(first_role))
                        .For(position.tensor.index / parameter.copies)
                        .For(start)
                        .Bits(segment.size));
    digest.set_crc32c(static_cast<uint32_t>(crc));
  }
  return absl::OkStatus();
}

// Under ZeRO the master weights have no replica, but at stages 1 and 2 the weights have.
absl::Status Audit::FlipBit(const std::string& tensor, Stream& stream) const {
  const Role role = state_.position().zero == 0 ? Role::kMaster : Role::kWeights;
  for (int unit = 0; unit < state_.units(); ++unit) {
    const ModelState::Contents& contents = KeptContents(role, unit);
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

const ModelState::Contents& Audit::KeptContents(Role role, int unit) const {
  return state_.IsSharded(role) ? state_.InShard(unit) : state_.InWhole(unit);
}

}  // namespace lockstep
