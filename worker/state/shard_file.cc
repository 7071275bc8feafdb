#include "worker/state/shard_file.h"

#include "absl/strings/str_format.h"
#include "base/retry.h"
#include "base/status_macros.h"
#include "base/text.h"
#include "checkpoint/manifest.h"

namespace lockstep {
namespace {

// A buffer of this size stays in the CPU's cache while it is filled, checksummed and written.
constexpr size_t kWriteBytes = 256 << 10;

std::string HeaderOf(std::span<const OwnedPieces> owned) {
  std::vector<safetensors::Entry> entries;
  for (const OwnedPieces& unit : owned) {
    for (const auto& [parameter, box, offset] : unit.pieces)
      entries.push_back({PieceName(unit.role_name, parameter->name, box),
                         "F32",
                         {box.rows.count, box.cols.count}});
  }
  return safetensors::MakeHeader(entries);
}

}  // namespace

std::vector<OwnedPieces> ListOwnedPieces(const ParameterTable& table,
                                         std::span<const ModelState::StoredRole> roles) {
  std::vector<OwnedPieces> owned;
  size_t essential = 0;
  for (const ModelState::StoredRole& role : roles) {
    for (const UnitLayout& unit : table) {
      std::vector<Piece> pieces = unit.trained.PiecesIn(unit.trained.shard);
      for (Piece& piece : pieces) piece.offset -= unit.trained.shard.first;
      std::erase_if(pieces, [](const Piece& piece) { return !piece.parameter->owner; });
      if (!pieces.empty()) owned.push_back({role.name, std::move(pieces), essential});
      ++essential;
    }
  }
  return owned;
}

std::filesystem::path ShardPath(const v1::CheckpointOrder& order, int writer) {
  return absl::StrFormat("%s/rank-%05d.safetensors", order.folder(), writer);
}

absl::StatusOr<std::unique_ptr<ObjectWriter>> WriteShard(Storage& storage,
                                                         const std::filesystem::path& file,
                                                         std::span<const OwnedPieces> owned,
                                                         RowReader read, Interrupted interrupted) {
  ASSIGN_OR_RETURN(std::unique_ptr<ObjectWriter> out, storage.Create(file));
  std::string bytes = HeaderOf(owned);
  for (const OwnedPieces& unit : owned) {
    for (const auto& [parameter, box, offset] : unit.pieces) {
      for (int64_t row = 0; row < box.rows.count; ++row) {
        RETURN_IF_ERROR(
            read(unit.essential, {offset + row * parameter->cols, box.cols.count}, bytes));
        if (bytes.size() < kWriteBytes) continue;
        if (interrupted()) return absl::CancelledError();
        RETURN_IF_ERROR(out->Append(bytes));
        bytes.clear();
      }
    }
  }
  RETURN_IF_ERROR(out->Append(bytes));
  return out;
}

absl::StatusOr<v1::Shard> CommitShard(Storage& storage, const std::filesystem::path& file,
                                      absl::StatusOr<std::unique_ptr<ObjectWriter>> written,
                                      Interrupted interrupted) {
  ASSIGN_OR_RETURN(const std::unique_ptr<ObjectWriter> out, std::move(written));
  RETURN_IF_ERROR(out->Commit());
  v1::Shard shard;
  shard.set_file(file.filename().string());
  shard.set_bytes(out->size());
  shard.set_crc32c(out->crc32c());
  RETURN_IF_ERROR(CheckShard(storage, file.parent_path(), shard, [&](int64_t, std::string_view) {
    return interrupted() ? absl::CancelledError() : absl::OkStatus();
  }));
  return shard;
}

v1::ShardReport ReportOn(const v1::CheckpointOrder& order, const absl::StatusOr<v1::Shard>& shard) {
  v1::ShardReport report;
  report.set_number(order.number());
  if (shard.ok()) {
    *report.mutable_written() = *shard;
  } else {
    report.set_error(Printable(shard.status().message()));
    report.set_lost_storage(IsLasting(shard.status()));
  }
  return report;
}

}  // namespace lockstep
