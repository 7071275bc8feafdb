#include "storage/file.h"

#include <sys/stat.h>

#include "absl/crc/crc32c.h"
#include "base/testing.h"

namespace lockstep {
namespace {

TEST(OutputFile, AppearsOnlyOnCommitWithItsChecksum) {
  const ScratchFolder folder;
  const auto path = folder.path() / "a";
  ASSERT_OK_AND_ASSIGN(OutputFile file, OutputFile::Create(path));
  ASSERT_OK(file.Append("1234"));
  ASSERT_OK(file.Append("56789"));
  EXPECT_FALSE(std::filesystem::exists(path));
  ASSERT_OK(file.Commit());
  EXPECT_EQ(file.crc32c(), 0xE3069283);  // The check value of CRC-32C.
  ASSERT_OK_AND_ASSIGN(const InputFile written, InputFile::Open(path));
  EXPECT_EQ(Crc32cOf(written).value(), 0xE3069283);
}

TEST(OutputFile, HasAbseilsChecksumHoweverItsBytesAreCut) {
  const ScratchFolder folder;
  ASSERT_OK_AND_ASSIGN(OutputFile file, OutputFile::Create(folder.path() / "a"));
  std::string all;
  for (int size = 0; size < 40; ++size) {
    for (int i = 0; i < size; ++i) all.push_back(static_cast<char>(all.size() * 37));
    ASSERT_OK(file.Append(std::string_view(all).substr(all.size() - size)));
    EXPECT_EQ(absl::crc32c_t{file.crc32c()}, absl::ComputeCrc32c(all)) << size;
  }
}

TEST(OutputFile, LeavesNothingWhenAbandoned) {
  const ScratchFolder folder;
  ASSERT_OK(OutputFile::Create(folder.path() / "a")->Append("half"));
  EXPECT_TRUE(std::filesystem::is_empty(folder.path()));
}

TEST(ReadFile, RefusesWhatIsNotASmallRegularFile) {
  const ScratchFolder folder;
  ASSERT_EQ(mkfifo((folder.path() / "pipe").c_str(), 0600), 0);
  EXPECT_THAT(ReadFile(folder.path() / "pipe", 9).status(), IsBadInput("pipe or device"));
  EXPECT_THAT(ReadFile(folder.path(), 9).status(), IsBadInput("is a folder"));
  EXPECT_THAT(ReadFile(folder.path() / "gone", 9).status(), IsBadInput("No such file"));
  EXPECT_THAT(ReadFile(folder.Write("big", "0123456789"), 9).status(), IsBadInput("limit is 9"));
}

TEST(InputFile, ReportsAFileThatWasCutWhileOpen) {
  const ScratchFolder folder;
  ASSERT_OK_AND_ASSIGN(const InputFile file, InputFile::Open(folder.Write("a", "0123")));
  std::filesystem::resize_file(file.path(), 2);
  std::string out(4, '\0');
  EXPECT_TRUE(absl::IsDataLoss(file.Read(0, out)));
}

}  // namespace
}  // namespace lockstep
