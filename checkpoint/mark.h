// The mark: a small object that a run's coordinator keeps beside the checkpoints. A host whose
// mount has fallen away sees an empty folder and no error, and only the missing mark shows that.
#pragma once

#include <cstdint>
#include <filesystem>

#include "absl/status/statusor.h"
#include "storage/storage.h"

namespace lockstep {

// Not every run has a mark. The first two functions do nothing for an empty path.

// Writes the mark, unless it is there.
absl::Status PlaceMark(Storage& storage, const std::filesystem::path& mark);

// Returns a lasting fault if the storage answers that the mark is not there.
absl::Status RequireMark(Storage& storage, const std::filesystem::path& mark);

// A probe is an empty object beside the mark, by which a host shows that it can write there.
std::filesystem::path ProbeBeside(const std::filesystem::path& mark, uint32_t number);
// Writes a probe, and returns its number, which is never 0.
absl::StatusOr<uint32_t> LeaveProbe(Storage& storage, const std::filesystem::path& mark);

// Removes the mark, and any probes that nobody has collected.
absl::Status RemoveMark(Storage& storage, const std::filesystem::path& mark);

}  // namespace lockstep
