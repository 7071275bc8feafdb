#include "worker/state/shard_writer.h"

#include <algorithm>

#include "absl/time/clock.h"
#include "base/status_macros.h"
#include "worker/state/state_loader.h"

namespace lockstep {
namespace {

// Small enough to stay in cache from its copy to its checksum and its write.
constexpr size_t kWriteBytes = 256 << 10;

absl::Status TooSlow(const std::filesystem::path& file) {
  return absl::UnavailableError(file.string() +
                                ": was given up, since its storage held an update back for half of "
                                "faults.step_timeout. Set checkpoint.copy to true");
}

absl::StatusOr<v1::Shard> Commit(absl::StatusOr<OutputFile> out,
                                 const std::filesystem::path& file) {
  RETURN_IF_ERROR(out.status());
  RETURN_IF_ERROR(out->Commit());
  v1::Shard shard;
  shard.set_file(file.filename().string());
  shard.set_bytes(out->size());
  shard.set_crc32c(out->crc32c());
  return shard;
}

}  // namespace

ShardWriter::ShardWriter(const ModelState& state, bool on_host, bool from_a_copy, MemoryPlan& plan)
    : state_(state), from_a_copy_(from_a_copy || !on_host) {
  if (!on_host)
    downloader_.emplace(std::ranges::max(state.table(), {}, &UnitLayout::size).size, plan);
  for (const auto& [role, name] : kStoredRoles) {
    for (int unit = 0; unit < state.units(); ++unit) {
      const UnitLayout& layout = state.table()[unit];
      std::vector<Piece> pieces = layout.PiecesIn(layout.shard);
      for (Piece& piece : pieces) piece.offset -= layout.shard.first;
      std::erase_if(pieces, [](const Piece& piece) { return !piece.parameter->owner; });
      if (pieces.empty()) continue;
      parts_.push_back({role, name, unit, std::move(pieces)});
      if (from_a_copy_) plan.AddPageable(parts_.back().host, DType::kF32, 1, layout.shard.count);
    }
  }
}

absl::Status ShardWriter::Start(std::filesystem::path file, Stream& stream, absl::Duration timeout,
                                Done done) {
  if (thread_.joinable()) thread_.join();
  for (Part& part : parts_) {
    const Tensor shard = state_.Shard(part.role, part.unit);
    if (downloader_) {
      RETURN_IF_ERROR(downloader_->Copy(shard, part.host, stream, timeout));
    } else if (from_a_copy_) {
      stream.Run(op::Copy{shard, part.host});
    } else {
      part.host = shard;
    }
  }
  RETURN_IF_ERROR(stream.Wait(absl::Now() + timeout));
  reading_state_ = !from_a_copy_;
  given_up_ = false;
  thread_ = std::jthread(
      [this, file = std::move(file), done = std::move(done)](const std::stop_token& stop) {
        absl::StatusOr<OutputFile> written = Write(file, stop);
        {
          const std::scoped_lock lock(mutex_);
          reading_state_ = false;
        }
        released_.notify_all();
        const absl::StatusOr<v1::Shard> shard = Commit(std::move(written), file);
        if (!stop.stop_requested()) done(shard);
      });
  return absl::OkStatus();
}

bool ShardWriter::reading_state() const {
  const std::scoped_lock lock(mutex_);
  return reading_state_;
}

void ShardWriter::Release(absl::Duration patience) {
  std::unique_lock lock(mutex_);
  if (released_.wait_for(lock, absl::ToChronoNanoseconds(patience),
                         [&] { return !reading_state_; }))
    return;
  reading_state_ = false;
  given_up_ = true;
}

absl::StatusOr<OutputFile> ShardWriter::Write(const std::filesystem::path& file,
                                              const std::stop_token& stop) const {
  std::vector<safetensors::Entry> entries;
  for (const Part& part : parts_) {
    for (const auto& [parameter, box, offset] : part.pieces)
      entries.push_back({PieceName(part.role_name, parameter->name, box),
                         "F32",
                         {box.rows.count, box.cols.count}});
  }
  RETURN_IF_ERROR(CreateFolders(file.parent_path()));
  ASSIGN_OR_RETURN(OutputFile out, OutputFile::Create(file));
  std::string bytes = safetensors::MakeHeader(entries);
  for (const Part& part : parts_) {
    for (const auto& [parameter, box, offset] : part.pieces) {
      for (int64_t row = 0; row < box.rows.count; ++row) {
        const std::span<char> values =
            HostValues<char>(part.host.Elements(offset + row * parameter->cols, box.cols.count));
        {
          const std::scoped_lock lock(mutex_);
          if (given_up_) return TooSlow(file);
          bytes.append(values.data(), values.size());
        }
        if (bytes.size() < kWriteBytes) continue;
        if (stop.stop_requested()) return absl::CancelledError();
        RETURN_IF_ERROR(out.Append(bytes));
        bytes.clear();
      }
    }
  }
  RETURN_IF_ERROR(out.Append(bytes));
  return out;
}

}  // namespace lockstep
