// Telling whether an input file is still the one that a run began with.
#pragma once

#include "absl/status/statusor.h"
#include "proto/job.pb.h"
#include "storage/file.h"

namespace lockstep {

// Returns the file's path, size, modification time and CRC-32C. It reads the whole file.
absl::StatusOr<v1::Fingerprint> FingerprintOf(const InputFile& file,
                                              const ChunkInspector& inspect = {});

// Opens the fingerprinted file. If its size or its checksum differs, the error is FileChanged().
// The checksum is computed again only if the modification time has changed.
absl::StatusOr<InputFile> OpenUnchanged(const v1::Fingerprint& fingerprint);

// Returns the job's error for an input file that is no longer what the run began with.
absl::Status FileChanged(const std::string& path);

}  // namespace lockstep
