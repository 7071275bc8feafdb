// What the readers of a dataset's files have in common.
#pragma once

#include <algorithm>
#include <cstring>
#include <filesystem>
#include <optional>
#include <string>

#include "absl/strings/ascii.h"
#include "base/status_macros.h"
#include "storage/file.h"

namespace lockstep {

inline constexpr char kPrepareAgain[] = ". Copy or prepare the dataset again.";

template <typename T>
T ValueAt(std::string_view bytes, size_t offset) {
  T value;
  std::memcpy(&value, bytes.data() + offset, sizeof value);
  return value;
}

// The file of the same name with another extension, in either letter case.
inline std::optional<std::filesystem::path> Beside(std::filesystem::path file,
                                                   const std::string& extension) {
  std::error_code ignored;
  for (const std::string& spelling : {extension, absl::AsciiStrToUpper(extension)}) {
    if (std::filesystem::exists(file.replace_extension(spelling), ignored)) return file;
  }
  return std::nullopt;
}

// As much as there is, of the first `most` bytes.
inline absl::StatusOr<std::string> StartOf(const InputFile& file, int64_t most) {
  std::string bytes(std::min(most, file.size()), 0);
  RETURN_IF_ERROR(file.Read(0, bytes));
  return bytes;
}

}  // namespace lockstep
