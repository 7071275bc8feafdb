// Writes a rank's shard of a checkpoint while training goes on.
#pragma once

#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <thread>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "base/mutex.h"
#include "proto/control.pb.h"
#include "storage/storage.h"
#include "worker/state/downloader.h"
#include "worker/state/model_state.h"
#include "worker/state/shard_file.h"

namespace lockstep {

// A shard holds the master weights and optimizer slots that the rank owns. They change only in an
// update, so when they are in host memory the writer needs no copy: it reads them in place, during
// the next step's forward and backward passes.
//
// Only the training thread calls the writer. Destroy it before the memory plan. The destructor
// does as Abandon() does.
class ShardWriter {
 public:
  using Done = std::function<void(const absl::StatusOr<v1::Shard>&)>;

  // `on_host` is Device::IsHost(). Where it is false, the shard is always written from a copy.
  ShardWriter(const ModelState& state, bool on_host, bool from_a_copy, MemoryPlan& plan);

  // Waits for the previous shard and for the stream, and starts a thread that writes `file`. That
  // thread calls `done`, with the shard once it is committed and read back, or with the storage's
  // error. It writes nothing unless it sees `mark`. Start() itself returns only the device's
  // errors. `storage` must outlive the writer.
  absl::Status Start(Storage& storage, std::filesystem::path file, Stream& stream,
                     absl::Duration timeout, Done done, std::filesystem::path mark = {});

  // Gives up a shard that is being written, without calling `done`. It waits for any storage call
  // that is under way.
  void Abandon();

  // Says whether the thread is still reading the state in place. That ends before the commit.
  bool reading_state() const;

  // Returns once the state may change, so call it before every update. If the reading outlasts
  // `patience`, the shard fails rather than hold up training.
  void Release(absl::Duration patience);

 private:
  absl::Status ReadRow(const std::filesystem::path& file, size_t essential, Range elements,
                       std::string& bytes) const;

  const ModelState& state_;
  const bool from_a_copy_;
  const std::vector<OwnedPieces> owned_;
  // For each of ModelState::Essentials() that has an owned piece: its memory, or a copy of that.
  std::vector<Tensor> on_host_;
  std::optional<Downloader> downloader_;  // It is set only if the device is not the host.

  // The writing thread also holds this mutex while it copies a row of the state, but never during
  // a storage call. So once Release() has set `given_up_`, no read can race with the update.
  mutable Mutex mutex_;
  bool reading_state_ ABSL_GUARDED_BY(mutex_) = false;
  bool given_up_ ABSL_GUARDED_BY(mutex_) = false;
  CondVar reading_ended_;

  std::jthread thread_;  // It is the last member, so that it is joined before the others go.
};

}  // namespace lockstep
