#include "data/corpus.h"

#include <random>

#include "absl/strings/str_replace.h"
#include "base/testing.h"

namespace lockstep {
namespace {

class CorpusTest : public testing::Test {
 protected:
  absl::StatusOr<Corpus> Open(const std::vector<std::string>& contents) {
    v1::ResolvedJob job;
    job.mutable_model()->set_vocabulary(256);
    for (const std::string& text : contents) {
      ASSIGN_OR_RETURN(*job.add_train_files(),
                       InspectDataFile(folder_.Write(absl::StrCat(files_++, ".txt"), text), {256}));
    }
    return Corpus::Open(job.train_files(), {256});
  }

  static std::string Read(Corpus& corpus, int64_t first, int64_t count) {
    std::vector<int32_t> tokens(count);
    EXPECT_OK(corpus.Read(first, tokens));
    return {tokens.begin(), tokens.end()};
  }

  ScratchFolder folder_;
  int files_ = 0;
};

TEST_F(CorpusTest, FilesJoinAndWindowsTextReadsAsClean) {
  std::mt19937 random(7);  // NOLINT(bugprone-random-generator-seed)
  std::string text;
  for (int i = 0; i < 120'000; ++i) text += "a\n\xC3"[random() % 3];
  const std::string windows = "\xEF\xBB\xBF" + absl::StrReplaceAll(text, {{"\n", "\r\n"}});
  ASSERT_OK_AND_ASSIGN(Corpus corpus, Open({"x\ry", windows, text}));
  const std::string whole = "x\ry" + text + text;
  ASSERT_EQ(corpus.size(), whole.size());
  EXPECT_TRUE(Read(corpus, 0, corpus.size()) == whole);
  for (int trial = 0; trial < 100; ++trial) {
    const int64_t first = random() % (whole.size() - 99);
    EXPECT_EQ(Read(corpus, first, 99), whole.substr(first, 99));
  }
}

TEST_F(CorpusTest, BinaryDataIsTakenAsItIs) {
  const std::string bytes("\r\n\0\r\n", 5);
  ASSERT_OK_AND_ASSIGN(Corpus corpus, Open({bytes}));
  EXPECT_EQ(Read(corpus, 0, 5), bytes);
}

TEST_F(CorpusTest, RefusesWhatItCannotRead) {
  EXPECT_THAT(Open({""}).status(), IsBadInput("is empty"));
  EXPECT_THAT(Open({"\xFF\xFEh"}).status(), IsBadInput("UTF-16"));
  EXPECT_THAT(InspectDataFile(folder_.Write("a.NPY", "ab"), {256}).status(),
              IsBadInput("is a NumPy array"));
  EXPECT_THAT(InspectDataFile(folder_.Write("a.txt", "a\nb\xC3"), {128}).status(),
              IsBadInput("a.txt:2: token 3 is the byte 195"));
}

}  // namespace
}  // namespace lockstep
