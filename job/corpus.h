// Text files as one stream of tokens.
#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "base/file.h"
#include "proto/job.pb.h"

namespace lockstep {

// A token is a byte. So that it does not matter how a text was saved, a leading byte order mark is
// dropped and CRLF reads as LF. A file with a NUL byte is not text, and is taken as it is.

// Reads a whole file once, to count and check its tokens.
absl::StatusOr<v1::Fingerprint> InspectDataFile(const std::filesystem::path& path,
                                                int32_t vocabulary);

class Corpus {
 public:
  // The files must still be as they were inspected.
  static absl::StatusOr<Corpus> Open(const v1::ResolvedJob& job);

  int64_t size() const { return size_; }

  // Tokens from number `first` on. Requires first + tokens.size() <= size().
  absl::Status Read(int64_t first, std::span<int32_t> tokens);

 private:
  // Where to start reading for the tokens from `token` on. A file with nothing to drop has one; any
  // other has one for each block.
  struct Landmark {
    int64_t token;
    int file;
    int64_t offset;
  };

  std::vector<v1::Fingerprint> files_;
  std::vector<Landmark> landmarks_;
  int64_t size_ = 0;
  int32_t vocabulary_ = 0;
  std::optional<InputFile> open_;  // Only the last one read: a glob may match thousands.
  std::string block_;
};

}  // namespace lockstep
