// Writes a rank's shard of a checkpoint while training goes on.
#pragma once

#include <condition_variable>
#include <deque>
#include <filesystem>
#include <functional>
#include <mutex>
#include <optional>
#include <string_view>
#include <thread>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "proto/control.pb.h"
#include "storage/file.h"
#include "worker/state/downloader.h"
#include "worker/state/model_state.h"

namespace lockstep {

// It writes the master weights and moments that the rank owns. They change only in an update, so on
// the host it needs no copy of them: it reads them in place, beside the next step's passes.
//
// It must be destroyed before the plan. That abandons a shard that is being written.
class ShardWriter {
 public:
  using Done = std::function<void(const absl::StatusOr<v1::Shard>&)>;

  // `on_host` is Device::IsHost(). Where it is false, the shard is always written from a copy.
  ShardWriter(const ModelState& state, bool on_host, bool from_a_copy, MemoryPlan& plan);

  // Waits for the shard before, and then for the stream. Another thread writes the shard and calls
  // `done`. Only the device's errors are returned.
  absl::Status Start(std::filesystem::path file, Stream& stream, absl::Duration timeout, Done done);

  // Whether it is still reading the state in place. That ends before the file is synced.
  bool reading_state() const;
  // Call this before the state changes. If the reading outlasts `patience`, the shard fails.
  void Release(absl::Duration patience);

 private:
  // One shard of a flat buffer. Its pieces' offsets are from its start.
  struct Part {
    Role role;
    std::string_view role_name;
    int unit;
    std::vector<Piece> pieces;
    Tensor host;
  };

  absl::StatusOr<OutputFile> Write(const std::filesystem::path& file,
                                   const std::stop_token& stop) const;

  const ModelState& state_;
  const bool from_a_copy_;
  std::deque<Part> parts_;
  std::optional<Downloader> downloader_;  // Only where the device is not the host.

  mutable std::mutex mutex_;  // Guards the next two, and is held to read the state in place.
  bool reading_state_ = false;
  bool given_up_ = false;
  std::condition_variable released_;

  std::jthread thread_;
};

}  // namespace lockstep
