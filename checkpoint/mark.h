// The mark: a small object that a run's coordinator keeps beside the checkpoints. A host whose
// mount has fallen away sees an empty folder and no error, and only the missing mark shows that.
#pragma once

#include <filesystem>

#include "absl/status/status.h"
#include "storage/storage.h"

namespace lockstep {

// Not every run has a mark. Both functions do nothing for an empty path.

// Writes the mark, unless it is there.
absl::Status PlaceMark(Storage& storage, const std::filesystem::path& mark);

// Returns a lasting fault if the storage answers that the mark is not there.
absl::Status RequireMark(Storage& storage, const std::filesystem::path& mark);

}  // namespace lockstep
