// The protocol for durable writes, under crashes and failed calls, and the double that shows them.
#include "storage/file_storage.h"

#include <future>

#include "base/testing.h"
#include "storage/crash_scenario.h"
#include "storage/faulty_file_system.h"

namespace lockstep {
namespace {

using testing::AnyOf;
using testing::IsEmpty;

std::string Contents(Storage& storage, const std::filesystem::path& path) {
  if (!storage.Exists(path).value()) return "(missing)";
  return ReadAll(*storage.Open(path).value(), 100).value();
}

TEST(FileStorage, ACrashLeavesAllOfANewObjectOrNoneAndAllOnceItIsCommitted) {
  CrashAtEveryCall({.prepare = [](Storage&) { return absl::OkStatus(); },
                    .act = [](Storage& storage) { return WriteObject(storage, "/a/b/c", "new"); },
                    .check =
                        [](Storage& storage, bool committed) {
                          EXPECT_THAT(Contents(storage, "/a/b/c"),
                                      AnyOf("new", committed ? "new" : "(missing)"));
                        }});
}

TEST(FileStorage, ACrashDuringAReplacementLeavesTheOldObjectOrTheNew) {
  CrashAtEveryCall({.prepare = [](Storage& storage) { return WriteObject(storage, "/a", "old"); },
                    .act = [](Storage& storage) { return WriteObject(storage, "/a", "new"); },
                    .check =
                        [](Storage& storage, bool committed) {
                          EXPECT_THAT(Contents(storage, "/a"),
                                      AnyOf("new", committed ? "new" : "old"));
                        }});
}

TEST(FileStorage, NoCrashBringsARemovedObjectBack) {
  CrashAtEveryCall({.prepare = [](Storage& storage) { return WriteObject(storage, "/a", "old"); },
                    .act = [](Storage& storage) { return storage.Remove("/a"); },
                    .check =
                        [](Storage& storage, bool removed) {
                          EXPECT_THAT(Contents(storage, "/a"),
                                      AnyOf("(missing)", removed ? "(missing)" : "old"));
                        }});
}

TEST(FileStorage, AnObjectWithAFailedWriteCannotBeCommittedAndLeavesNoFile) {
  FaultyFileSystem files;
  files.Fail({.operation = FileOperation::kWrite, .count = 1});
  {
    ASSERT_OK_AND_ASSIGN(const auto object, files.storage().Create("/a"));
    EXPECT_FALSE(object->Append("lost").ok());
    EXPECT_FALSE(object->Append("rest").ok());
    EXPECT_THAT(object->Commit(), IsError(ErrorClass::kPassing, "/a"));
  }
  EXPECT_THAT(files.List("/").value(), IsEmpty());
}

TEST(FileStorage, AFailureIsNotTakenForAnAbsence) {
  FaultyFileSystem files;
  Storage& storage = files.storage();
  ASSERT_OK(WriteObject(storage, "/folder/a", "x"));
  files.Fail({});
  const auto failed = IsError(ErrorClass::kPassing, "/folder");
  EXPECT_THAT(storage.Exists("/folder/a").status(), failed);
  EXPECT_THAT(storage.List("/folder").status(), failed);
  EXPECT_THAT(storage.Remove("/folder/a"), failed);
  EXPECT_THAT(storage.RemoveFolder("/folder"), failed);
  EXPECT_THAT(OpenExpected(storage, "/folder/a").status(), failed);
}

TEST(OpenExpected, BlamesTheHostForAnObjectThatItMayNotRead) {
  FaultyFileSystem files;
  ASSERT_OK(WriteObject(files.storage(), "/a", "x"));
  files.Fail({.operation = FileOperation::kOpen}, ErrorClass::kJob);
  EXPECT_THAT(OpenExpected(files.storage(), "/a").status(), IsError(ErrorClass::kHost, "/a"));
}

TEST(FaultyFileSystem, ACrashLosesUnsyncedBytesAndNamesAndClosesFiles) {
  FaultyFileSystem files;
  ASSERT_OK_AND_ASSIGN(const auto named, files.Create("/named"));
  ASSERT_OK(files.SyncFolder("/"));
  ASSERT_OK_AND_ASSIGN(const auto nameless, files.Create("/nameless"));
  for (WritableFile* file : {named.get(), nameless.get()}) {
    ASSERT_OK(file->Write("synced"));
    ASSERT_OK(file->Sync());
    ASSERT_OK(file->Write(" and not"));
  }
  files.Crash();
  EXPECT_FALSE(named->Write("too late").ok());
  EXPECT_EQ(Contents(files.storage(), "/named"), "synced");
  EXPECT_EQ(Contents(files.storage(), "/nameless"), "(missing)");
}

TEST(FaultyFileSystem, FailsCallsByOperationPathAndCount) {
  FaultyFileSystem files;
  files.Fail({.operation = FileOperation::kStat, .path_contains = "bad", .skip = 1, .count = 2},
             ErrorClass::kHost);
  EXPECT_OK(files.Stat("/bad").status());
  EXPECT_OK(files.Stat("/good").status());
  EXPECT_OK(files.MakeFolder("/bad"));
  EXPECT_THAT(files.Stat("/bad").status(), IsError(ErrorClass::kHost, "/bad"));
  EXPECT_THAT(files.Stat("/bad/a").status(), IsError(ErrorClass::kHost, "/bad/a"));
  EXPECT_OK(files.Stat("/bad").status());
  EXPECT_EQ(files.calls_struck(), 2);
}

TEST(FaultyFileSystem, AHungCallHoldsUpNoOtherAndGoesOnWhenHealed) {
  FaultyFileSystem files;
  files.Hang({.operation = FileOperation::kRename, .path_contains = "slow"});
  std::future<absl::Status> slow =
      std::async(std::launch::async, [&] { return WriteObject(files.storage(), "/slow", "x"); });
  files.WaitUntilACallHangs();
  EXPECT_OK(WriteObject(files.storage(), "/quick", "y"));
  EXPECT_EQ(Contents(files.storage(), "/slow"), "(missing)");
  files.Heal();
  EXPECT_OK(slow.get());
  EXPECT_EQ(Contents(files.storage(), "/slow"), "x");
}

}  // namespace
}  // namespace lockstep
