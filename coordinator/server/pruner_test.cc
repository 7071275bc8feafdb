#include "coordinator/server/pruner.h"

#include "base/testing.h"
#include "checkpoint/hold.h"
#include "checkpoint/listing.h"
#include "storage/faulty_file_system.h"

namespace lockstep {
namespace {

using testing::ElementsAre;

class PrunerTest : public testing::Test {
 protected:
  void Add(const std::string& name, bool committed = true) {
    CHECK_OK(WriteObject(storage_, root_ / name / "rank-00000.safetensors", "shard"));
    if (committed) CHECK_OK(WriteObject(storage_, root_ / name / "manifest.json", "manifest"));
  }

  // Returns when the deletions are over.
  void PruneNow(const Prune& prune) { Pruner(storage_, root_, "ours").Start(prune); }

  const std::filesystem::path root_ = "/checkpoints";
  FaultyFileSystem files_;
  Storage& storage_ = files_.storage();
};

TEST_F(PrunerTest, ListsCommittedCheckpointsNewestFirst) {
  for (const char* name : {"step-5-ours-g1", "step-10-ours-g2", "step-10-ours-g10", "copy.bak"})
    Add(name);
  Add("step-15-ours-g10", /*committed=*/false);
  EXPECT_THAT(ListCheckpoints(storage_, root_).value(),
              ElementsAre("step-10-ours-g10", "step-10-ours-g2", "step-5-ours-g1"));
}

TEST_F(PrunerTest, AFailedListingIsNotAnEmptyOne) {
  Add("step-5-ours-g1");
  for (const FileCalls& calls :
       {FileCalls{.operation = FileOperation::kList}, FileCalls{.path_contains = "manifest"}}) {
    files_.Fail(calls);
    EXPECT_THAT(ListCheckpoints(storage_, root_).status(), IsError(ErrorClass::kPassing, root_));
    files_.Heal();
  }
}

TEST_F(PrunerTest, PrunesThisRunsFoldersAndOthersOnlyByName) {
  for (const char* name : {"step-1-adopted-g1", "step-2-other-g1", "step-3-ours-g1",
                           "step-3-ours-g1.bak", "step-5-ours-g1"})
    Add(name);
  Add("step-4-ours-g1", /*committed=*/false);
  PruneNow({.keep = {"step-5-ours-g1"}, .drop = {"step-1-adopted-g1"}});
  EXPECT_THAT(storage_.List(root_).value(),
              ElementsAre("step-2-other-g1", "step-3-ours-g1.bak", "step-5-ours-g1"));
}

TEST_F(PrunerTest, AFailedDeletionIsFinishedByTheNextPrune) {
  Add("step-3-ours-g1");
  files_.Fail({.operation = FileOperation::kRemove, .path_contains = "rank-", .count = 1});
  PruneNow({});
  EXPECT_THAT(storage_.List(root_ / "step-3-ours-g1").value(),
              ElementsAre("rank-00000.safetensors"));
  PruneNow({});
  EXPECT_THAT(storage_.List(root_).value(), ElementsAre());
}

TEST_F(PrunerTest, AHungListingHoldsUpNoCallerAndSparesWhatIsOrderedMeanwhile) {
  Add("step-3-ours-g1");
  files_.Hang({.operation = FileOperation::kList});
  {
    Pruner pruner(storage_, root_, "ours");
    pruner.Start({.spare_from = {1, 5}});
    files_.WaitUntilACallHangs();
    Add("step-7-ours-g1");
    Add("step-2-ours-g2");
    files_.Heal();
  }
  EXPECT_THAT(storage_.List(root_).value(), ElementsAre("step-2-ours-g2", "step-7-ours-g1"));
}

TEST_F(PrunerTest, AHoldSparesAllThenOneAndThenNone) {
  Add("step-3-ours-g1");
  Add("step-4-ours-g1");
  {
    Hold hold(storage_, root_);
    PruneNow({});
    EXPECT_EQ(ListCheckpoints(storage_, root_)->size(), 2);
    hold.Narrow("step-3-ours-g1");
    PruneNow({});
    EXPECT_THAT(ListCheckpoints(storage_, root_).value(), ElementsAre("step-3-ours-g1"));
  }
  ASSERT_OK(WriteObject(storage_, root_ / ".hold-of-a-killed-reader", "1000 step-3-ours-g1"));
  PruneNow({});
  EXPECT_THAT(storage_.List(root_).value(), ElementsAre());
}

}  // namespace
}  // namespace lockstep
