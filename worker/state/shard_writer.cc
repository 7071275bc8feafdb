#include "worker/state/shard_writer.h"

#include <algorithm>

#include "absl/time/clock.h"
#include "base/error.h"
#include "base/status_macros.h"
#include "checkpoint/manifest.h"
#include "checkpoint/mark.h"

namespace lockstep {
namespace {

// A buffer of this size stays in the CPU's cache while it is filled, checksummed and written.
constexpr size_t kWriteBytes = 256 << 10;

absl::Status TooSlow(const std::filesystem::path& file) {
  return PassingError(file.string(),
                      ": was given up, since its storage held an update back for half of "
                      "faults.step_timeout. Set checkpoint.copy to true");
}

absl::StatusOr<v1::Shard> Commit(Storage& storage,
                                 absl::StatusOr<std::unique_ptr<ObjectWriter>> written,
                                 const std::filesystem::path& file) {
  ASSIGN_OR_RETURN(const std::unique_ptr<ObjectWriter> out, std::move(written));
  RETURN_IF_ERROR(out->Commit());
  v1::Shard shard;
  shard.set_file(file.filename().string());
  shard.set_bytes(out->size());
  shard.set_crc32c(out->crc32c());
  RETURN_IF_ERROR(CheckShard(storage, file.parent_path(), shard));
  return shard;
}

}  // namespace

ShardWriter::ShardWriter(const ModelState& state, bool on_host, bool from_a_copy, MemoryPlan& plan)
    : state_(state), from_a_copy_(from_a_copy || !on_host) {
  if (!on_host) downloader_.emplace(LargestTrainedGroup(state.table()), plan);
  for (const auto& [role, name] : state.stored_roles()) {
    for (int unit = 0; unit < state.units(); ++unit) {
      const ParameterGroup& group = state.table()[unit].trained;
      std::vector<Piece> pieces = group.PiecesIn(group.shard);
      for (Piece& piece : pieces) piece.offset -= group.shard.first;
      std::erase_if(pieces, [](const Piece& piece) { return !piece.parameter->owner; });
      if (pieces.empty()) continue;
      parts_.push_back({role, name, unit, std::move(pieces)});
      if (from_a_copy_) plan.AddPageable(parts_.back().host, DType::kF32, 1, group.shard.count);
    }
  }
}

absl::Status ShardWriter::Start(Storage& storage, std::filesystem::path file, Stream& stream,
                                absl::Duration timeout, Done done, std::filesystem::path mark) {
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
  {
    const MutexLock lock(mutex_);
    reading_state_ = !from_a_copy_;
    given_up_ = false;
  }
  thread_ = std::jthread([this, &storage, file = std::move(file), mark = std::move(mark),
                          done = std::move(done)](const std::stop_token& stop) {
    const absl::Status mounted = RequireMark(storage, mark);
    absl::StatusOr<std::unique_ptr<ObjectWriter>> written =
        mounted.ok() ? Write(storage, file, stop) : mounted;
    {
      const MutexLock lock(mutex_);
      reading_state_ = false;
    }
    reading_ended_.NotifyAll();
    const absl::StatusOr<v1::Shard> shard = Commit(storage, std::move(written), file);
    if (!stop.stop_requested()) done(shard);
  });
  return absl::OkStatus();
}

void ShardWriter::Abandon() { thread_ = std::jthread(); }

bool ShardWriter::reading_state() const {
  const MutexLock lock(mutex_);
  return reading_state_;
}

void ShardWriter::Release(absl::Duration patience) {
  // The cap keeps the deadline of an all but endless patience from overflowing.
  const auto deadline = std::chrono::steady_clock::now() +
                        absl::ToChronoNanoseconds(std::min(patience, absl::Hours(1'000'000)));
  const MutexLock lock(mutex_);
  while (reading_state_ && reading_ended_.WaitUntil(mutex_, deadline)) {
  }
  if (!reading_state_) return;
  reading_state_ = false;
  given_up_ = true;
}

absl::StatusOr<std::unique_ptr<ObjectWriter>> ShardWriter::Write(
    Storage& storage, const std::filesystem::path& file, const std::stop_token& stop) const {
  std::vector<safetensors::Entry> entries;
  for (const Part& part : parts_) {
    for (const auto& [parameter, box, offset] : part.pieces)
      entries.push_back({PieceName(part.role_name, parameter->name, box),
                         "F32",
                         {box.rows.count, box.cols.count}});
  }
  ASSIGN_OR_RETURN(std::unique_ptr<ObjectWriter> out, storage.Create(file));
  std::string bytes = safetensors::MakeHeader(entries);
  for (const Part& part : parts_) {
    for (const auto& [parameter, box, offset] : part.pieces) {
      for (int64_t row = 0; row < box.rows.count; ++row) {
        const std::span<char> values =
            HostValues<char>(part.host.Elements(offset + row * parameter->cols, box.cols.count));
        {
          const MutexLock lock(mutex_);
          if (given_up_) return TooSlow(file);
          bytes.append(values.data(), values.size());
        }
        if (bytes.size() < kWriteBytes) continue;
        if (stop.stop_requested()) return absl::CancelledError();
        RETURN_IF_ERROR(out->Append(bytes));
        bytes.clear();
      }
    }
  }
  RETURN_IF_ERROR(out->Append(bytes));
  return out;
}

}  // namespace lockstep
