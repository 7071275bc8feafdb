#include "worker/checkpoint/state_io.h"

#include <algorithm>

#include "absl/time/clock.h"
#include "base/file.h"
#include "base/status_macros.h"
#include "job/checkpoint.h"

namespace lockstep {
namespace {

constexpr int64_t kStagingElements = 1 << 18;  // At least the widest row that a config may have.

constexpr std::pair<Role, std::string_view> kStoredRoles[] = {
    {Role::kMaster, kMasterRole},
    {Role::kFirstMoment, kFirstMomentRole},
    {Role::kSecondMoment, kSecondMomentRole}};

struct Piece {
  const Parameter& parameter;
  const Slice& slice;
  Tensor matrix;
  std::string_view role;
};

std::vector<Piece> OwnedPieces(const ModelState& state) {
  std::vector<Piece> pieces;
  for (const auto& [role, name] : kStoredRoles) {
    for (int unit = 0; unit < state.units(); ++unit) {
      for (const Parameter* parameter : state.Stored(unit)) {
        const Tensor matrix =
            state.Flat(role, unit).View(parameter->offset, parameter->rows, parameter->cols);
        for (const Slice& slice : parameter->slices) {
          if (parameter->owner && slice.box.size() > 0)
            pieces.push_back({*parameter, slice, matrix, name});
        }
      }
    }
  }
  return pieces;
}

}  // namespace

StateIo::StateIo(const ModelState& state, absl::Duration timeout, MemoryPlan& plan)
    : state_(state), timeout_(timeout) {
  plan.Add(staging_, DType::kF32, 1, kStagingElements, Memory::kHost);
}

absl::Status StateIo::Load(Role role, const TensorSource& source, Stream& stream) const {
  state_.Zero(role, stream);
  for (int unit = 0; unit < state_.units(); ++unit) {
    const Tensor flat = state_.Flat(role, unit);
    for (const Parameter* parameter : state_.Stored(unit)) {
      // A parameter's slices lie side by side, and all have the same rows.
      const Range held = parameter->slices.front().box.rows;
      RETURN_IF_ERROR(ForEachChunk(*parameter, held.count, [&](Range rows, Tensor staged) {
        for (const Slice& slice : parameter->slices) {
          RETURN_IF_ERROR(source(*parameter,
                                 {{held.first + rows.first, rows.count}, slice.box.cols},
                                 &HostValues<float>(staged)[slice.local_col], staged.cols()));
        }
        stream.Run(op::Copy{
            staged, flat.Elements(parameter->offset + rows.first * staged.cols(), staged.size())});
        return stream.Wait(absl::Now() + timeout_);
      }));
    }
    if (role == Role::kMaster && state_.has_separate_weights())
      stream.Run(op::Cast{flat, state_.Flat(Role::kWeights, unit)});
  }
  return stream.status();
}

absl::StatusOr<v1::Shard> StateIo::WriteShard(const std::filesystem::path& file,
                                              Stream& stream) const {
  const std::vector<Piece> pieces = OwnedPieces(state_);
  std::vector<safetensors::Entry> entries;
  entries.reserve(pieces.size());
  for (const Piece& piece : pieces) {
    const Box& box = piece.slice.box;
    entries.push_back({PieceName(piece.role, piece.parameter.name, box),
                       "F32",
                       {box.rows.count, box.cols.count}});
  }
  RETURN_IF_ERROR(CreateFolders(file.parent_path()));
  ASSIGN_OR_RETURN(OutputFile out, OutputFile::Create(file));
  RETURN_IF_ERROR(out.Append(safetensors::MakeHeader(entries)));

  std::string bytes;
  for (const auto& [parameter, slice, matrix, role] : pieces) {
    RETURN_IF_ERROR(ForEachChunk(parameter, slice.box.rows.count, [&](Range rows, Tensor staged) {
      stream.Run(op::Copy{matrix.Rows(rows.first, rows.count), staged});
      RETURN_IF_ERROR(stream.Wait(absl::Now() + timeout_));
      bytes.clear();
      for (int64_t row = 0; row < rows.count; ++row) {
        const std::span<char> part =
            HostValues<char>(staged.Rows(row, 1).Elements(slice.local_col, slice.box.cols.count));
        bytes.append(part.data(), part.size());
      }
      return out.Append(bytes);
    }));
  }
  RETURN_IF_ERROR(out.Commit());

  v1::Shard shard;
  shard.set_file(file.filename().string());
  shard.set_bytes(out.size());
  shard.set_crc32c(out.crc32c());
  return shard;
}

absl::Status StateIo::ForEachChunk(const Parameter& parameter, int64_t rows,
                                   absl::FunctionRef<absl::Status(Range, Tensor)> visit) const {
  const int64_t most = staging_.size() / parameter.cols;
  for (int64_t first = 0; first < rows; first += most) {
    const int64_t count = std::min(most, rows - first);
    RETURN_IF_ERROR(visit({first, count}, staging_.View(0, count, parameter.cols)));
  }
  return absl::OkStatus();
}

}  // namespace lockstep
