// The .meta file in which `lockstep prepare` notes how it made a dataset.
#pragma once

#include <filesystem>
#include <string>

#include "absl/status/statusor.h"
#include "proto/job.pb.h"

namespace lockstep {

struct DatasetNotes {
  v1::Preparation preparation;
  int64_t tokenizer_tokens = 0;  // One more than the tokenizer's highest id, or 0.
};

// `tokens` is how many the dataset has.
absl::StatusOr<DatasetNotes> ReadDatasetNotes(const std::filesystem::path& meta, int64_t tokens);

// Whether `lockstep train` has made the dataset, and has named it by a hash.
bool IsCachedDataset(const v1::Fingerprint& file);

// Returns the name that the user knows a data file by. That of a cached dataset is its input's.
std::string ShownName(const v1::Fingerprint& file);

}  // namespace lockstep
