#include "checkpoint/manifest.h"

#include "absl/crc/crc32c.h"
#include "absl/strings/str_replace.h"
#include "base/testing.h"
#include "storage/crash_scenario.h"
#include "storage/faulty_file_system.h"
#include "storage/local_storage.h"

namespace lockstep {
namespace {

namespace fs = std::filesystem;

constexpr char kFolder[] = "/checkpoints/step-7";
constexpr const char* kShards[] = {"rank-00000.safetensors", "rank-00001.safetensors"};

fs::path PathOf(std::string_view file) { return fs::path(kFolder) / file; }

// Rank r holds row r of a 2x2 tensor.
std::string ShardBytes(int rank) {
  const safetensors::Entry piece[] = {
      {PieceName(kMasterRole, "w", {{rank, 1}, {0, 2}}), "F32", {1, 2}}};
  const float row[] = {rank * 2 + 1.0F, rank * 2 + 2.0F};
  return safetensors::MakeHeader(piece) + safetensors::Encode("F32", row);
}

v1::Manifest TheManifest() {
  v1::Manifest manifest;
  for (int rank = 0; rank < 2; ++rank) {
    v1::Shard& shard = *manifest.add_shards();
    shard.set_file(kShards[rank]);
    shard.set_bytes(std::ssize(ShardBytes(rank)));
    shard.set_crc32c(static_cast<uint32_t>(absl::ComputeCrc32c(ShardBytes(rank))));
  }
  return manifest;
}

absl::Status Save(Storage& storage) {
  for (int rank = 0; rank < 2; ++rank)
    RETURN_IF_ERROR(WriteObject(storage, PathOf(kShards[rank]), ShardBytes(rank)));
  return WriteManifest(storage, kFolder, TheManifest());
}

// Goes through every reader, and expects the saved values if they all succeed.
absl::Status Load(Storage& storage) {
  ASSIGN_OR_RETURN(const v1::Manifest manifest, ReadWholeCheckpoint(storage, kFolder));
  ASSIGN_OR_RETURN(const TensorStore store, OpenShards(storage, kFolder, manifest));
  float values[4] = {};
  RETURN_IF_ERROR(store.Read(StoredName(kMasterRole, "w"), {{0, 2}, {0, 2}}, values, 2));
  EXPECT_THAT(values, testing::ElementsAre(1, 2, 3, 4));
  return absl::OkStatus();
}

bool HasManifest(Storage& storage) { return storage.Exists(PathOf(kManifestName)).value(); }

TEST(Checkpoint, ACrashWhileSavingLeavesAWholeCheckpointOrNone) {
  CrashAtEveryCall({.prepare = [](Storage&) { return absl::OkStatus(); },
                    .act = Save,
                    .check =
                        [](Storage& storage, bool saved) {
                          if (!saved && !HasManifest(storage)) return;
                          EXPECT_OK(Load(storage));
                        }});
}

TEST(Checkpoint, ACrashWhileDeletingLeavesAWholeCheckpointOrNone) {
  CrashAtEveryCall({.prepare = Save,
                    .act = [](Storage& storage) { return DeleteCheckpoint(storage, kFolder); },
                    .check =
                        [](Storage& storage, bool deleted) {
                          if (!HasManifest(storage)) return;
                          EXPECT_FALSE(deleted);
                          EXPECT_OK(Load(storage));
                        }});
}

class SavedCheckpoint : public testing::Test {
 protected:
  SavedCheckpoint() { CHECK_OK(Save(storage_)); }

  std::string Contents(std::string_view file) {
    return ReadAll(*storage_.Open(PathOf(file)).value(), 1 << 20).value();
  }
  void Replace(std::string_view file, const std::string& contents) {
    CHECK_OK(WriteObject(storage_, PathOf(file), contents));
  }

  FaultyFileSystem files_;
  Storage& storage_ = files_.storage();
};

TEST_F(SavedCheckpoint, NoFailedCallIsTakenForCorruption) {
  for (const ErrorClass error_class : {ErrorClass::kPassing, ErrorClass::kHost}) {
    for (int call = 0;; ++call) {
      files_.Heal();
      files_.Fail({.skip = call, .count = 1}, error_class);
      const absl::Status loaded = Load(storage_);
      if (files_.calls_struck() == 0) {
        EXPECT_OK(loaded);
        EXPECT_GT(call, 0);
        break;
      }
      EXPECT_THAT(loaded, IsError(error_class, kFolder)) << "call " << call;
    }
  }
}

TEST_F(SavedCheckpoint, AnyFlippedBitCutOrMissingFileIsCorruptionThatNamesTheFile) {
  for (const char* file : {kManifestName, kShards[1]}) {
    const auto corrupt = IsError(ErrorClass::kCorruption, file);
    const std::string whole = Contents(file);
    for (size_t at = 0; at < whole.size(); ++at) {
      std::string flipped = whole;
      flipped[at] ^= 2;  // Among other things, this turns format version 1 into 3.
      for (const std::string& damaged : {flipped, whole.substr(0, at)}) {
        Replace(file, damaged);
        ASSERT_THAT(Load(storage_), corrupt) << "byte " << at;
      }
    }
    ASSERT_OK(storage_.Remove(PathOf(file)));
    EXPECT_THAT(Load(storage_), corrupt);
    Replace(file, whole);
  }
}

TEST_F(SavedCheckpoint, OneFromANewerReleaseIsRefusedAndNotCalledDamaged) {
  const std::string text = Contents(kManifestName);
  const std::string rest = absl::StrReplaceAll(
      text.substr(text.find(',') + 1), {{"\"format_version\": 1", "\"format_version\": 9"}});
  Replace(kManifestName, absl::StrFormat("{\n \"crc32c\": \"%08x\",%s",
                                         static_cast<uint32_t>(absl::ComputeCrc32c(rest)), rest));
  EXPECT_THAT(Load(storage_), IsBadInput("has format version 9"));
}

TEST(Manifest, OneThatHasGrownPastTheLimitIsDamaged) {
  const ScratchFolder scratch;
  ASSERT_OK(WriteObject(LocalStorage(), scratch.path() / kManifestName, "{"));
  std::filesystem::resize_file(scratch.path() / kManifestName, (1 << 30) + 1);
  EXPECT_THAT(ReadManifest(LocalStorage(), scratch.path()).status(),
              IsError(ErrorClass::kCorruption, "larger than any manifest"));
}

// Every rank opens every shard, but only one reads it through.
TEST_F(SavedCheckpoint, EveryRankGivesTheSameCauseForADamagedShard) {
  const std::string whole = Contents(kShards[1]);
  std::string flipped = whole;
  flipped[8] ^= 1;  // This is the header's opening brace.
  for (const std::string& damaged : {whole.substr(0, whole.size() - 1), flipped}) {
    Replace(kShards[1], damaged);
    const absl::Status checked = ReadWholeCheckpoint(storage_, kFolder).status();
    EXPECT_THAT(checked, IsError(ErrorClass::kCorruption, "rank-00001.safetensors: is damaged"));
    for (const Axis reader : {Axis{0, 2}, Axis{1, 2}})
      EXPECT_EQ(OpenShards(storage_, kFolder, TheManifest(), reader).status(), checked);
  }
}

TEST_F(SavedCheckpoint, AShardThatIsNotSeenIsItsWritersFaultOnlyIfAnotherIs) {
  ASSERT_OK(storage_.Remove(PathOf(kShards[0])));
  EXPECT_THAT(WriteManifest(storage_, kFolder, TheManifest()),
              IsError(ErrorClass::kHost, kShards[0]));
  ASSERT_OK(storage_.Remove(PathOf(kShards[1])));
  EXPECT_THAT(WriteManifest(storage_, kFolder, TheManifest()),
              IsError(ErrorClass::kPassing, kShards[0]));
}

TEST_F(SavedCheckpoint, AReaderChecksAnotherReadersShardBeforeItUsesIt) {
  std::string flipped = Contents(kShards[1]);
  flipped.back() ^= 1;
  Replace(kShards[1], flipped);
  ASSERT_OK_AND_ASSIGN(const TensorStore store,
                       OpenShards(storage_, kFolder, TheManifest(), {0, 2}));
  float values[2] = {};
  EXPECT_THAT(store.Read("master/w", {{1, 1}, {0, 2}}, values, 2),
              IsError(ErrorClass::kCorruption, kShards[1]));
}

TEST_F(SavedCheckpoint, ValuesThatDifferFromThoseThatWereCheckedAreNotGivenOut) {
  ASSERT_OK_AND_ASSIGN(const TensorStore store, OpenShards(storage_, kFolder, TheManifest()));
  std::string flipped = Contents(kShards[0]);
  flipped.back() ^= 1;
  Replace(kShards[0], flipped);
  float values[2] = {};
  EXPECT_THAT(store.Read("master/w", {{0, 1}, {0, 2}}, values, 2),
              IsError(ErrorClass::kPassing, "different bytes"));
}

TEST_F(SavedCheckpoint, AHeaderThatWasMisreadIsNotBelieved) {
  const std::string whole = Contents(kShards[1]);
  Replace(kShards[1], absl::StrReplaceAll(whole, {{"@1,0", "@3,0"}}));
  ASSERT_OK_AND_ASSIGN(const TensorStore store,
                       OpenShards(storage_, kFolder, TheManifest(), {0, 2}));
  Replace(kShards[1], whole);
  float values[2] = {};
  EXPECT_THAT(store.Read("master/w", {{3, 1}, {0, 2}}, values, 2),
              IsError(ErrorClass::kPassing, "different headers"));
}

TEST_F(SavedCheckpoint, AComplaintStandsUnlessTheFileThatItNamesIsWholeHere) {
  Replace(kShards[1], "short");
  for (const std::string_view whole :
       {std::string_view(kShards[0]), std::string_view(kManifestName)})
    EXPECT_OK(CheckComplaint(storage_, kFolder, PathOf(whole).string() + ": is damaged"));
  EXPECT_THAT(CheckComplaint(storage_, kFolder, PathOf(kShards[1]).string() + ": is damaged"),
              IsError(ErrorClass::kCorruption, "it has 5 bytes"));
  EXPECT_THAT(CheckComplaint(storage_, kFolder, "holds step 6"),
              IsError(ErrorClass::kCorruption, "holds step 6"));
}

TEST_F(SavedCheckpoint, AShardThatShrinksAfterItsHeaderWasReadIsCorruption) {
  ASSERT_OK_AND_ASSIGN(const TensorStore store, OpenShards(storage_, kFolder, TheManifest()));
  Replace(kShards[0], "short");
  float values[2] = {};
  EXPECT_THAT(store.Read("master/w", {{0, 1}, {0, 2}}, values, 2),
              IsError(ErrorClass::kCorruption, kShards[0]));
}

TEST(Checkpoint, GetsNoManifestWhileAShardIsMissingOrShort) {
  FaultyFileSystem files;
  Storage& storage = files.storage();
  ASSERT_OK(WriteObject(storage, PathOf(kShards[0]), ShardBytes(0)));
  EXPECT_THAT(WriteManifest(storage, kFolder, TheManifest()),
              IsError(ErrorClass::kHost, "sees no such file"));
  ASSERT_OK(WriteObject(storage, PathOf(kShards[1]), "short"));
  EXPECT_THAT(WriteManifest(storage, kFolder, TheManifest()), IsError(ErrorClass::kHost, "sees 5"));
  EXPECT_FALSE(HasManifest(storage));
}

}  // namespace
}  // namespace lockstep
