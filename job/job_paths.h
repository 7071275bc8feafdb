// The files that a job names.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "job/job_file.h"

namespace lockstep {

absl::StatusOr<std::string> Absolute(const JobFile& file, std::string_view key,
                                     const std::filesystem::path& written);

// Returns the absolute paths that the patterns under `key` match, in order. A dataset appears as
// its .bin file.
absl::StatusOr<std::vector<std::string>> ListDataFiles(
    const JobFile& file, std::string_view key,
    const google::protobuf::RepeatedPtrField<std::string>& patterns);

// The value of `data.tokenizer` for text that is read as bytes.
inline constexpr char kBytesAsTokens[] = "bytes";
bool NamesBytes(const v1::DataSpec& data);

// Returns the folder that has the job's tokenizer, or an empty path if it has none.
absl::StatusOr<std::filesystem::path> TokenizerFolder(const JobFile& file);

// Returns `checkpoint.dir` as an absolute path or an s3:// address, or nothing if it is not set.
absl::StatusOr<std::string> ResolveCheckpointDir(const JobFile& file);

// Refuses a folder that Lockstep is to write to if it is a URL, or its whole path is not UTF-8.
absl::Status CheckLocalFolder(std::string_view flag, const std::filesystem::path& folder);

}  // namespace lockstep
