// A few bytes that stand for any number of input files, so that a manifest stays small.
#pragma once

#include "absl/crc/crc32c.h"
#include "absl/strings/str_cat.h"
#include "proto/job.pb.h"

namespace lockstep {

inline v1::FileDigest DigestOf(const google::protobuf::RepeatedPtrField<v1::Fingerprint>& files) {
  absl::crc32c_t crc{0};
  for (const v1::Fingerprint& file : files) {
    crc = absl::ExtendCrc32c(
        crc, absl::StrCat(file.bytes(), " ", file.crc32c(), " ", file.mask().crc32c(), "\n"));
    if (file.has_index()) crc = absl::ExtendCrc32c(crc, absl::StrCat(file.index().crc32c(), "\n"));
  }
  v1::FileDigest digest;
  digest.set_files(files.size());
  digest.set_crc32c(static_cast<uint32_t>(crc));
  return digest;
}

// Returns the job with a digest in the place of each long list of data files.
inline v1::ResolvedJob Abridged(v1::ResolvedJob job) {
  constexpr int kMostFilesListed = 64;
  if (job.train_files_size() > kMostFilesListed) {
    *job.mutable_train_digest() = DigestOf(job.train_files());
    job.clear_train_files();
    job.mutable_spec()->mutable_data()->clear_train();
  }
  if (job.validation_files_size() > kMostFilesListed) {
    *job.mutable_validation_digest() = DigestOf(job.validation_files());
    job.clear_validation_files();
    job.mutable_spec()->mutable_data()->clear_validation();
  }
  return job;
}

}  // namespace lockstep
