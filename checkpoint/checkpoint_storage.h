// The storage that a checkpoint's path leads to.
#pragma once

#include <filesystem>
#include <memory>

#include "proto/job.pb.h"
#include "storage/storage.h"

namespace lockstep {

// Returns S3 for an s3:// address, and otherwise the file system. A call that hangs fails after
// StoragePatience(faults).
std::unique_ptr<Storage> CheckpointStorage(const std::filesystem::path& path,
                                           const v1::FaultSpec& faults);

}  // namespace lockstep
