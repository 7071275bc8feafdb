// Writes a rank's shard of a checkpoint while training goes on.
#pragma once

#include <deque>
#include <filesystem>
#include <functional>
#include <string_view>
#include <thread>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "proto/control.pb.h"
#include "worker/model_state.h"

namespace lockstep {

// It has a host copy of the master weights and moments that the rank owns, and so must be destroyed
// before the plan. That abandons a shard that is being written.
class ShardWriter {
 public:
  using Done = std::function<void(const absl::StatusOr<v1::Shard>&)>;

  ShardWriter(const ModelState& state, MemoryPlan& plan);

  // Waits for the shard before, and then for the copy. Another thread writes it and calls `done`.
  // Only the device's errors are returned.
  absl::Status Start(std::filesystem::path file, Stream& stream, absl::Duration timeout, Done done);

 private:
  // One shard of a flat buffer. Its pieces' offsets are from its start.
  struct Copy {
    Role role;
    std::string_view role_name;
    int unit;
    std::vector<Piece> pieces;
    Tensor host;
  };

  absl::StatusOr<v1::Shard> Write(const std::filesystem::path& file,
                                  const std::stop_token& stop) const;

  const ModelState& state_;
  std::deque<Copy> copies_;
  std::jthread thread_;
};

}  // namespace lockstep
