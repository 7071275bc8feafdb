// Text files and token files as one stream of tokens.
#pragma once

#include <algorithm>
#include <cstdint>
#include <filesystem>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "data/token_files.h"
#include "proto/job.pb.h"
#include "storage/mapped_file.h"

namespace lockstep {

using DataFiles = google::protobuf::RepeatedPtrField<v1::Fingerprint>;

int64_t TokensIn(const DataFiles& files);

// In text, a token is a byte. So that it does not matter how a text was saved, a leading byte order
// mark is dropped and CRLF reads as LF. A file with a NUL byte is not text, and is taken as it is.

// Reads a whole file once, to count and check its tokens.
absl::StatusOr<v1::Fingerprint> InspectDataFile(const std::filesystem::path& path,
                                                const Reading& reading);

class Corpus {
 public:
  // The files must still be as they were inspected.
  static absl::StatusOr<Corpus> Open(const DataFiles& files, int32_t vocabulary);

  int64_t size() const { return size_; }

  // Fills `tokens` with those from number `first` on. Requires first + tokens.size() <= size().
  absl::Status Read(int64_t first, std::span<int32_t> tokens);

  // Fills `mask` with 1 for each token from number `first` on that counts in the loss, and with 0
  // for each other. In a file with no mask, all count.
  absl::Status ReadMask(int64_t first, std::span<uint8_t> mask);
  bool has_masks() const { return std::ranges::any_of(files_, &v1::Fingerprint::has_mask); }

 private:
  // A landmark says at which byte of which file a token lies. In text with CRLF, tokens and bytes
  // drift apart, so such a file has a landmark for each block. Any other file has only one.
  struct Landmark {
    int64_t token;
    int file;
    int64_t offset;
  };

  // Keeps only the file that was read last mapped, since a glob may match thousands.
  struct Mapping {
    const v1::Fingerprint* of = nullptr;
    std::optional<MappedFile> file;

    absl::Status Read(const v1::Fingerprint& wanted, int64_t offset, std::span<char> out);
  };

  const Landmark& LandmarkOf(int64_t token) const;
  // Reads into `block_`.
  absl::Status ReadText(const Landmark& from, int64_t first, int64_t most);

  std::vector<v1::Fingerprint> files_;
  Mapping tokens_, masks_;
  std::vector<Landmark> landmarks_;
  int64_t size_ = 0;
  int32_t vocabulary_ = 0;
  std::optional<InputFile> open_;  // The text file that was read last.
  std::string block_;
};

}  // namespace lockstep
