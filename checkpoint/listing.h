// Finds the checkpoints in a folder, with no help from a record.
#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "storage/storage.h"

namespace lockstep {

// Returns the names of the folders in `root` that have a manifest, newest first. A failure of the
// storage is an error, and never an empty list.
absl::StatusOr<std::vector<std::string>> ListCheckpoints(Storage& storage,
                                                         const std::filesystem::path& root);

}  // namespace lockstep
