#include "cli/launcher/hang_detector.h"

#include "gmock/gmock.h"
#include "gtest/gtest.h"

namespace lockstep {
namespace {

using testing::ElementsAre;
using testing::IsEmpty;

constexpr pid_t kCoordinator = 10, kWorker = 20;
constexpr HangDetector::CoordinatorState kWorking = {kCoordinator, /*listening=*/true,
                                                     /*showed_life=*/true};
constexpr HangDetector::CoordinatorState kSilent = {kCoordinator, /*listening=*/true,
                                                    /*showed_life=*/false};

class HangDetectorTest : public testing::Test {
 protected:
  HangDetectorTest() {
    faults_.mutable_coordinator_outage()->set_seconds(20);
    faults_.mutable_step_timeout()->set_seconds(8);
    hang_detector_.Check(now_, {}, faults_);
  }

  // Checks ten times in each of `seconds`, and returns the pids that were found to hang.
  std::vector<pid_t> Pass(int seconds, const HangDetector::CoordinatorState& coordinator) {
    std::vector<pid_t> hung;
    for (int check = 0; check < 10 * seconds; ++check) {
      now_ += absl::Milliseconds(100);
      for (const HangDetector::Hang& hang : hang_detector_.Check(now_, coordinator, faults_))
        hung.push_back(hang.pid);
    }
    return hung;
  }

  HangDetector hang_detector_;
  v1::FaultSpec faults_;
  absl::Time now_;
};

TEST_F(HangDetectorTest, ASilentCoordinatorIsKilledOnceAfterHalfTheOutage) {
  EXPECT_THAT(Pass(10, kSilent), IsEmpty());
  EXPECT_THAT(Pass(1, kSilent), ElementsAre(kCoordinator));
}

TEST_F(HangDetectorTest, ASignOfLifeRestartsTheCoordinatorsClock) {
  EXPECT_THAT(Pass(9, kSilent), IsEmpty());
  EXPECT_THAT(Pass(1, kWorking), IsEmpty());
  EXPECT_THAT(Pass(9, kSilent), IsEmpty());
}

TEST_F(HangDetectorTest, AnAbsentCoordinatorIsNeverKilled) { EXPECT_THAT(Pass(60, {}), IsEmpty()); }

TEST_F(HangDetectorTest, TimeInWhichTheLauncherWasStoppedDoesNotCount) {
  hang_detector_.WatchWorker(kWorker);
  now_ += absl::Hours(1);
  EXPECT_THAT(Pass(1, kSilent), IsEmpty());
}

TEST_F(HangDetectorTest, OnlyAWorkerThatHasNotJoinedIsKilledAfterHalfTheStepTimeout) {
  hang_detector_.WatchWorker(kWorker);
  hang_detector_.WatchWorker(kWorker + 1);
  EXPECT_THAT(Pass(4, kWorking), IsEmpty());
  hang_detector_.ForgetWorker(kWorker + 1);
  EXPECT_THAT(Pass(1, kWorking), ElementsAre(kWorker));
}

TEST_F(HangDetectorTest, AWorkerIsNotBlamedForACoordinatorThatIsAbsentOrSilent) {
  hang_detector_.WatchWorker(kWorker);
  EXPECT_THAT(Pass(60, {}), IsEmpty());
  EXPECT_THAT(Pass(11, kSilent), ElementsAre(kCoordinator));
}

TEST_F(HangDetectorTest, AShortTimeoutStillLeavesASecond) {
  faults_.clear_coordinator_outage();
  EXPECT_THAT(Pass(1, kSilent), IsEmpty());
  EXPECT_THAT(Pass(1, kSilent), ElementsAre(kCoordinator));
}

}  // namespace
}  // namespace lockstep
