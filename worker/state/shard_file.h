// The file in which one worker stores what it owns of a checkpoint.
#pragma once

#include <filesystem>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "proto/control.pb.h"
#include "storage/storage.h"
#include "worker/state/model_state.h"

namespace lockstep {

// What a worker owns of one unit's flat buffer, for one role.
struct OwnedPieces {
  std::string role_name;
  std::vector<Piece> pieces;  // Their offsets count from the start of the rank's ZeRO shard.
  size_t essential;           // The place of that shard in ModelState::Essentials().
};

// The result points into `table`.
std::vector<OwnedPieces> ListOwnedPieces(const ParameterTable& table,
                                         std::span<const ModelState::StoredRole> roles);

std::filesystem::path ShardPath(const v1::CheckpointOrder& order, int writer);

// Appends to `bytes` these elements of one of ModelState::Essentials().
using RowReader =
    absl::FunctionRef<absl::Status(size_t essential, Range elements, std::string& bytes)>;
// Both functions below ask this now and then, and fail with CANCELLED once it is true.
using Interrupted = absl::FunctionRef<bool()>;

// Writes the whole file, and returns it without committing it.
absl::StatusOr<std::unique_ptr<ObjectWriter>> WriteShard(Storage& storage,
                                                         const std::filesystem::path& file,
                                                         std::span<const OwnedPieces> owned,
                                                         RowReader read, Interrupted interrupted);

// Commits the file, and reads it back.
absl::StatusOr<v1::Shard> CommitShard(Storage& storage, const std::filesystem::path& file,
                                      absl::StatusOr<std::unique_ptr<ObjectWriter>> written,
                                      Interrupted interrupted);

v1::ShardReport ReportOn(const v1::CheckpointOrder& order, const absl::StatusOr<v1::Shard>& shard);

}  // namespace lockstep
