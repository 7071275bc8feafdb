// Assertions on statuses, and scratch folders, for tests.
#pragma once

#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <string>
#include <string_view>

#include "absl/log/check.h"
#include "base/error.h"
#include "base/status_macros.h"
#include "gmock/gmock.h"
#include "gtest/gtest.h"

#define ASSERT_OK(expression) ASSERT_EQ((expression), absl::OkStatus())
#define EXPECT_OK(expression) EXPECT_EQ((expression), absl::OkStatus())

// NOLINTBEGIN(bugprone-macro-parentheses): `target` may be a declaration.
#define LOCKSTEP_ASSERT_OK_AND_ASSIGN(result, target, expression) \
  auto result = (expression);                                     \
  ASSERT_OK(result.status());                                     \
  target = *std::move(result)
// NOLINTEND(bugprone-macro-parentheses)

#define ASSERT_OK_AND_ASSIGN(target, expression) \
  LOCKSTEP_ASSERT_OK_AND_ASSIGN(LOCKSTEP_PASTE(result_, __LINE__), target, expression)

namespace lockstep {

// Matches a status of this class whose message contains `text`.
inline auto IsError(ErrorClass error_class, const std::string& text) {
  return testing::AllOf(testing::ResultOf("class", ClassOf, error_class),
                        testing::Property(&absl::Status::message, testing::HasSubstr(text)));
}

inline auto IsBadInput(const std::string& text) { return IsError(ErrorClass::kJob, text); }

// A new empty folder, removed with its contents on destruction.
class ScratchFolder {
 public:
  ScratchFolder() {
    std::string pattern = testing::TempDir() + "lockstep-XXXXXX";
    PCHECK(mkdtemp(pattern.data()) != nullptr);
    path_ = pattern;
  }
  ScratchFolder(const ScratchFolder&) = delete;
  ScratchFolder& operator=(const ScratchFolder&) = delete;
  ~ScratchFolder() {
    std::error_code ignored;
    std::filesystem::remove_all(path_, ignored);
  }

  const std::filesystem::path& path() const { return path_; }

  // Writes a file, with any folders above it, and returns its path.
  std::filesystem::path Write(const std::string& name, std::string_view contents) const {
    std::filesystem::path file = path_ / name;
    std::filesystem::create_directories(file.parent_path());
    std::ofstream(file, std::ios::binary) << contents;
    return file;
  }

 private:
  std::filesystem::path path_;
};

}  // namespace lockstep
