#include "worker/state/shard_writer.h"

#include <algorithm>

#include "absl/time/clock.h"
#include "base/error.h"
#include "base/status_macros.h"
#include "checkpoint/mark.h"

namespace lockstep {

ShardWriter::ShardWriter(const ModelState& state, bool on_host, bool from_a_copy, MemoryPlan& plan)
    : state_(state),
      from_a_copy_(from_a_copy || !on_host),
      owned_(ListOwnedPieces(state.table(), state.stored_roles())),
      on_host_(state.stored_roles().size() * state.units()) {
  if (!on_host) downloader_.emplace(LargestTrainedGroup(state.table()), plan);
  if (!from_a_copy_) return;
  for (const OwnedPieces& unit : owned_) {
    const int64_t size = state.table()[unit.essential % state.units()].trained.shard.count;
    plan.AddPageable(on_host_[unit.essential], DType::kF32, 1, size);
  }
}

absl::Status ShardWriter::Start(Storage& storage, std::filesystem::path file, Stream& stream,
                                absl::Duration timeout, Done done, std::filesystem::path mark) {
  if (thread_.joinable()) thread_.join();
  const std::vector<Tensor> essentials = state_.Essentials();
  for (const OwnedPieces& unit : owned_) {
    const Tensor shard = essentials[unit.essential];
    Tensor& host = on_host_[unit.essential];
    if (downloader_) {
      RETURN_IF_ERROR(downloader_->Copy(shard, host, stream, timeout));
    } else if (from_a_copy_) {
      stream.Run(op::Copy{shard, host});
    } else {
      host = shard;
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
    const auto read = [&](size_t essential, Range elements, std::string& bytes) {
      return ReadRow(file, essential, elements, bytes);
    };
    const auto stopped = [&] { return stop.stop_requested(); };
    const absl::Status mounted = RequireMark(storage, mark);
    absl::StatusOr<std::unique_ptr<ObjectWriter>> written =
        mounted.ok() ? WriteShard(storage, file, owned_, read, stopped) : mounted;
    {
      const MutexLock lock(mutex_);
      reading_state_ = false;
    }
    reading_ended_.NotifyAll();
    const absl::StatusOr<v1::Shard> shard = CommitShard(storage, file, std::move(written), stopped);
    if (!stopped()) done(shard);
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

absl::Status ShardWriter::ReadRow(const std::filesystem::path& file, size_t essential,
                                  Range elements, std::string& bytes) const {
  const std::span<char> values =
      HostValues<char>(on_host_[essential].Elements(elements.first, elements.count));
  const MutexLock lock(mutex_);
  if (given_up_) {
    return PassingError(file.string(),
                        ": was given up, since its storage held an update back for half of "
                        "faults.step_timeout. Set checkpoint.copy to true");
  }
  bytes.append(values.data(), values.size());
  return absl::OkStatus();
}

}  // namespace lockstep
