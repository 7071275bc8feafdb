// The conformance suite: what every implementation of Storage must do.
#include "storage/storage.h"

#include "absl/crc/crc32c.h"
#include "base/testing.h"
#include "storage/faulty_file_system.h"
#include "storage/local_storage.h"
#include "storage/timed_storage.h"

namespace lockstep {
namespace {

using testing::ElementsAre;
using testing::IsEmpty;

enum class Backend : uint8_t { kLocal, kFaulty, kTimed };

class StorageConformance : public testing::TestWithParam<Backend> {
 protected:
  // Returns the object's bytes, or the error's message.
  std::string Contents(const std::filesystem::path& path) {
    const absl::StatusOr<std::unique_ptr<ObjectReader>> object = storage_.Open(path);
    return object.ok() ? ReadAll(**object, 1 << 30).value()
                       : std::string(object.status().message());
  }

  const ScratchFolder scratch_;
  const std::filesystem::path root_ = scratch_.path();
  FaultyFileSystem faulty_;
  const std::unique_ptr<Storage> timed_ = WithDeadlines(LocalStorage(), absl::Minutes(1));
  Storage& storage_ = GetParam() == Backend::kLocal    ? LocalStorage()
                      : GetParam() == Backend::kFaulty ? faulty_.storage()
                                                       : *timed_;
};

TEST_P(StorageConformance, AnObjectAppearsOnlyOnCommit) {
  const auto path = root_ / "new/folders/a";
  ASSERT_OK_AND_ASSIGN(const auto object, storage_.Create(path));
  ASSERT_OK(object->Append("1234"));
  ASSERT_OK(object->Append("56789"));
  EXPECT_FALSE(storage_.Exists(path).value());
  EXPECT_THAT(storage_.List(path.parent_path()).value(), IsEmpty());
  ASSERT_OK(object->Commit());
  EXPECT_EQ(storage_.Size(path).value(), 9);
  EXPECT_EQ(Contents(path), "123456789");
  EXPECT_EQ(object->size(), 9);
  EXPECT_EQ(object->crc32c(), 0xE3069283);  // This is the published check value of CRC-32C.
}

TEST_P(StorageConformance, AnObjectIsReplacedOnCommitAndNotIfTheWriterIsAbandoned) {
  ASSERT_OK(WriteObject(storage_, root_ / "a", "the first"));
  ASSERT_OK(storage_.Create(root_ / "a").value()->Append("abandoned"));
  EXPECT_EQ(Contents(root_ / "a"), "the first");
  ASSERT_OK(WriteObject(storage_, root_ / "a", "second"));
  EXPECT_EQ(Contents(root_ / "a"), "second");
}

TEST_P(StorageConformance, AnEmptyObjectExists) {
  ASSERT_OK(WriteObject(storage_, root_ / "a", ""));
  EXPECT_EQ(storage_.Size(root_ / "a").value(), 0);
  EXPECT_EQ(Contents(root_ / "a"), "");
}

TEST_P(StorageConformance, ReadsAnyRangeButNoneBeyondTheEnd) {
  ASSERT_OK(WriteObject(storage_, root_ / "a", "0123456789"));
  ASSERT_OK_AND_ASSIGN(const auto object, storage_.Open(root_ / "a"));
  std::string out(3, '\0');
  ASSERT_OK(object->Read(7, out));
  EXPECT_EQ(out, "789");
  ASSERT_OK(object->Read(1, out));
  EXPECT_EQ(out, "123");
  EXPECT_THAT(object->Read(8, out), IsError(ErrorClass::kPassing, root_ / "a"));
}

TEST_P(StorageConformance, TheChecksumDoesNotDependOnHowTheBytesAreCut) {
  ASSERT_OK_AND_ASSIGN(const auto object, storage_.Create(root_ / "a"));
  std::string all;
  for (int size = 0; size < 40; ++size) {
    for (int i = 0; i < size; ++i) all.push_back(static_cast<char>(all.size() * 37));
    ASSERT_OK(object->Append(std::string_view(all).substr(all.size() - size)));
    EXPECT_EQ(absl::crc32c_t{object->crc32c()}, absl::ComputeCrc32c(all)) << size;
  }
  ASSERT_OK(object->Append(std::string(3 << 20, 'x')));  // Crc32cOf() then needs several chunks.
  ASSERT_OK(object->Commit());
  EXPECT_EQ(Crc32cOf(*storage_.Open(root_ / "a").value()).value(), object->crc32c());
}

TEST_P(StorageConformance, NeitherAMissingPathNorAFolderIsAnObject) {
  ASSERT_OK(WriteObject(storage_, root_ / "folder/a", "x"));
  for (const char* name : {"gone", "gone/a", "folder", "folder/a/b"}) {
    EXPECT_EQ(storage_.Size(root_ / name).value(), std::nullopt) << name;
    EXPECT_THAT(storage_.Open(root_ / name).status(), IsBadInput(root_ / name));
    EXPECT_THAT(OpenExpected(storage_, root_ / name).status(),
                IsError(ErrorClass::kCorruption, root_ / name));
  }
}

TEST_P(StorageConformance, ListsOneLevelInOrder) {
  for (const char* name : {"b/deep/x", "c", "b/y", "a"})
    ASSERT_OK(WriteObject(storage_, root_ / name, "x"));
  EXPECT_THAT(storage_.List(root_).value(), ElementsAre("a", "b", "c"));
  EXPECT_THAT(storage_.List(root_ / "b/").value(), ElementsAre("deep", "y"));
  EXPECT_THAT(storage_.List(root_ / "gone").value(), IsEmpty());
  EXPECT_THAT(storage_.List(root_ / "a").value(), IsEmpty());
}

TEST_P(StorageConformance, RemovesOnlyWhatIsNamedAndMayBeAskedTwice) {
  for (const char* name : {"a", "aa", "b/deep/x", "b/y", "bb/z"})
    ASSERT_OK(WriteObject(storage_, root_ / name, "x"));
  ASSERT_OK_AND_ASSIGN(const auto unfinished, storage_.Create(root_ / "b/unfinished"));
  for (int time = 0; time < 2; ++time) {
    EXPECT_OK(storage_.Remove(root_ / "a"));
    EXPECT_OK(storage_.RemoveFolder(root_ / "b"));
    EXPECT_OK(storage_.Remove(root_ / "b/y"));
    EXPECT_THAT(storage_.List(root_).value(), ElementsAre("aa", "bb"));
  }
}

INSTANTIATE_TEST_SUITE_P(Local, StorageConformance, testing::Values(Backend::kLocal));
INSTANTIATE_TEST_SUITE_P(Faulty, StorageConformance, testing::Values(Backend::kFaulty));
INSTANTIATE_TEST_SUITE_P(Timed, StorageConformance, testing::Values(Backend::kTimed));

}  // namespace
}  // namespace lockstep
