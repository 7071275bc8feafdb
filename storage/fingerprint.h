// Telling whether an input file is still the one that a run began with.
#pragma once

#include "absl/status/statusor.h"
#include "proto/job.pb.h"
#include "storage/file.h"

namespace lockstep {

// Reads the whole file.
absl::StatusOr<v1::Fingerprint> FingerprintOf(const InputFile& file,
                                              const ChunkInspector& inspect = {});

// Reads the file again only if its time has changed. Any difference is bad input.
absl::StatusOr<InputFile> OpenUnchanged(const v1::Fingerprint& fingerprint);

absl::Status FileChanged(const std::string& path);

}  // namespace lockstep
