#include "worker/checkpoint/shard_writer.h"

#include "absl/time/clock.h"
#include "base/file.h"
#include "base/status_macros.h"
#include "worker/checkpoint/state_loader.h"

namespace lockstep {
namespace {

constexpr size_t kWriteBytes = 1 << 20;

}  // namespace

ShardWriter::ShardWriter(const ModelState& state, MemoryPlan& plan) : state_(state) {
  for (const auto& [role, name] : kStoredRoles) {
    for (int unit = 0; unit < state.units(); ++unit) {
      const UnitLayout& layout = state.table()[unit];
      std::vector<Piece> pieces = layout.PiecesIn(layout.shard);
      for (Piece& piece : pieces) piece.offset -= layout.shard.first;
      std::erase_if(pieces, [](const Piece& piece) { return !piece.parameter->owner; });
      if (pieces.empty()) continue;
      copies_.push_back({role, name, unit, std::move(pieces)});
      plan.Add(copies_.back().host, DType::kF32, 1, layout.shard.count, Use::kHost);
    }
  }
}

absl::Status ShardWriter::Start(std::filesystem::path file, Stream& stream, absl::Duration timeout,
                                Done done) {
  if (thread_.joinable()) thread_.join();
  for (const Copy& copy : copies_)
    stream.Run(op::Copy{state_.Shard(copy.role, copy.unit), copy.host});
  RETURN_IF_ERROR(stream.Wait(absl::Now() + timeout));
  thread_ = std::jthread(
      [this, file = std::move(file), done = std::move(done)](const std::stop_token& stop) {
        const absl::StatusOr<v1::Shard> shard = Write(file, stop);
        if (!stop.stop_requested()) done(shard);
      });
  return absl::OkStatus();
}

absl::StatusOr<v1::Shard> ShardWriter::Write(const std::filesystem::path& file,
                                             const std::stop_token& stop) const {
  std::vector<safetensors::Entry> entries;
  for (const Copy& copy : copies_) {
    for (const auto& [parameter, box, offset] : copy.pieces)
      entries.push_back({PieceName(copy.role_name, parameter->name, box),
                         "F32",
                         {box.rows.count, box.cols.count}});
  }
  RETURN_IF_ERROR(CreateFolders(file.parent_path()));
  ASSIGN_OR_RETURN(OutputFile out, OutputFile::Create(file));
  std::string bytes = safetensors::MakeHeader(entries);
  for (const Copy& copy : copies_) {
    for (const auto& [parameter, box, offset] : copy.pieces) {
      for (int64_t row = 0; row < box.rows.count; ++row) {
        const std::span<char> part =
            HostValues<char>(copy.host.Elements(offset + row * parameter->cols, box.cols.count));
        bytes.append(part.data(), part.size());
        if (bytes.size() < kWriteBytes) continue;
        if (stop.stop_requested()) return absl::CancelledError();
        RETURN_IF_ERROR(out.Append(bytes));
        bytes.clear();
      }
    }
  }
  RETURN_IF_ERROR(out.Append(bytes));
  RETURN_IF_ERROR(out.Commit());

  v1::Shard shard;
  shard.set_file(file.filename().string());
  shard.set_bytes(out.size());
  shard.set_crc32c(out.crc32c());
  return shard;
}

}  // namespace lockstep
