// Copies a checkpoint, also from one kind of storage to another.
#pragma once

#include <filesystem>
#include <string>

#include "absl/status/statusor.h"
#include "proto/record.pb.h"
#include "storage/storage.h"

namespace lockstep {

// Checks each shard as it reads it, and returns corruption if one is damaged. The copy belongs to
// the run `run_id`. Its manifest is written last, and returned.
absl::StatusOr<v1::Manifest> CopyCheckpoint(Storage& source, const std::filesystem::path& from,
                                            Storage& target, const std::filesystem::path& to,
                                            const std::string& run_id);

}  // namespace lockstep
