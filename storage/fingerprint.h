// Telling whether an input file is still the one that a run began with.
#pragma once

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "proto/job.pb.h"
#include "storage/file.h"

namespace lockstep {

// Returns the file's path, size, times and CRC-32C. It reads the whole file.
absl::StatusOr<v1::Fingerprint> FingerprintOf(const InputFile& file,
                                              const ChunkInspector& inspect = {});

// True if the file at the fingerprint's path still has its size and both its times.
bool LooksUnchanged(const v1::Fingerprint& fingerprint);

// Calls `read`, which reads from `file`, and returns FileChanged() unless the file had the
// fingerprint's size and checksum meanwhile. The checksum is computed only for times of the file
// that this process has not checked yet, and `read` is then called again.
absl::Status ReadUnchanged(const InputFile& file, const v1::Fingerprint& fingerprint,
                           absl::FunctionRef<absl::Status()> read);

// Opens the fingerprinted file, and checks it in the same way.
absl::StatusOr<InputFile> OpenUnchanged(const v1::Fingerprint& fingerprint);

// Returns the job's error for an input file that is no longer what the run began with.
absl::Status FileChanged(const std::string& path);

}  // namespace lockstep
