#include "cli/launcher/restart_policy.h"

#include <sys/wait.h>

#include <csignal>

#include "gtest/gtest.h"

namespace lockstep {
namespace {

constexpr int kWorkers = 2;
constexpr bool kEnded = true, kGoingOn = false;
constexpr absl::Time kNow = absl::UnixEpoch();

Children::Exit ExitedWith(int code) { return {"daemon", 42, W_EXITCODE(code, 0)}; }
Children::Exit Killed() { return {"daemon", 42, W_EXITCODE(0, SIGKILL)}; }

v1::FaultSpec Faults(int max_restarts) {
  v1::FaultSpec faults;
  faults.set_max_restarts(max_restarts);
  faults.mutable_grace_period()->set_seconds(30);
  return faults;
}

// Starts what the policy asks for, as the Supervisor does, and returns the number of new workers.
int StartAll(RestartPolicy& policy) {
  if (policy.ShouldStartCoordinator()) {
    policy.OnCoordinatorStarted();
    policy.OnCoordinatorListening(Faults(2), kWorkers);
  }
  int started = 0;
  for (; policy.ShouldStartWorker(); ++started) policy.OnWorkerStarted();
  return started;
}

RestartPolicy Running() {
  RestartPolicy policy(Faults(0));
  StartAll(policy);
  return policy;
}

TEST(RestartPolicy, WorkersStartOnlyOnceTheCoordinatorListens) {
  RestartPolicy policy(Faults(0));
  EXPECT_TRUE(policy.ShouldStartCoordinator());
  policy.OnCoordinatorStarted();
  EXPECT_FALSE(policy.ShouldStartCoordinator());
  EXPECT_FALSE(policy.ShouldStartWorker());
  policy.OnCoordinatorListening(Faults(0), 3);
  EXPECT_EQ(StartAll(policy), 3);
}

TEST(RestartPolicy, TheCoordinatorGivesTheRunsExitCode) {
  for (const auto& [given, expected] : {std::pair(0, 0), {1, 1}, {2, 2}, {3, 3}, {66, 1}}) {
    RestartPolicy policy = Running();
    policy.OnCoordinatorExit(ExitedWith(given), kEnded);
    EXPECT_EQ(policy.exit_code(), expected);
  }
}

TEST(RestartPolicy, AFirstCoordinatorThatFailsBeforeListeningIsNotRestarted) {
  RestartPolicy policy(Faults(5));
  policy.OnCoordinatorStarted();
  policy.OnCoordinatorExit(ExitedWith(1), kGoingOn);
  EXPECT_EQ(policy.exit_code(), 1);
}

TEST(RestartPolicy, AKilledCoordinatorIsRestartedUpToTheJobsLimit) {
  RestartPolicy policy = Running();
  for (int restart = 0; restart < 2; ++restart) {
    policy.OnCoordinatorExit(Killed(), kGoingOn);
    ASSERT_EQ(policy.exit_code(), std::nullopt);
    ASSERT_TRUE(policy.ShouldStartCoordinator());
    StartAll(policy);
  }
  policy.OnCoordinatorExit(Killed(), kGoingOn);
  EXPECT_EQ(policy.exit_code(), 1);
  EXPECT_EQ(policy.gave_up_on(), "daemon (pid 42) died of signal 9 (Killed)");
}

TEST(RestartPolicy, ProgressResetsTheCountOfRestarts) {
  RestartPolicy policy = Running();
  for (int restart = 0; restart < 10; ++restart) {
    policy.OnCoordinatorExit(Killed(), kGoingOn);
    policy.OnWorkerExit(Killed(), kGoingOn, kNow);
    StartAll(policy);
    policy.OnProgress();
  }
  EXPECT_EQ(policy.exit_code(), std::nullopt);
}

TEST(RestartPolicy, ADrainedCoordinatorDoesNotCountAgainstTheLimit) {
  RestartPolicy policy = Running();
  for (int restart = 0; restart < 10; ++restart) {
    policy.OnCoordinatorExit(ExitedWith(1), kGoingOn);
    ASSERT_TRUE(policy.ShouldStartCoordinator());
    StartAll(policy);
  }
  EXPECT_EQ(policy.exit_code(), std::nullopt);
}

TEST(RestartPolicy, ANewCoordinatorWaitsForEarlierWorkersWhileOneLives) {
  EXPECT_TRUE(RestartPolicy(Faults(0)).EarlierWorkersAreGone());
  RestartPolicy policy = Running();
  policy.OnCoordinatorExit(Killed(), kGoingOn);
  policy.OnWorkerExit(Killed(), kGoingOn, kNow);
  EXPECT_FALSE(policy.EarlierWorkersAreGone());
  policy.OnWorkerExit(Killed(), kGoingOn, kNow);
  EXPECT_TRUE(policy.EarlierWorkersAreGone());
}

TEST(RestartPolicy, WorkersThatJoinAndFailTheirCheckupsAreLeftToTheCoordinator) {
  RestartPolicy policy = Running();
  for (int failure = 0; failure < 20; ++failure) {
    policy.OnWorkerJoined(ExitedWith(1).pid);
    policy.OnWorkerExit(ExitedWith(1), kGoingOn, kNow);
    ASSERT_EQ(policy.exit_code(), std::nullopt);
    ASSERT_EQ(StartAll(policy), 1);
  }
}

TEST(RestartPolicy, WorkersThatKeepDyingEndTheRun) {
  RestartPolicy policy = Running();
  for (int death = 0; death < (2 + 1) * kWorkers; ++death) {
    policy.OnWorkerExit(ExitedWith(1), kGoingOn, kNow);
    ASSERT_EQ(policy.exit_code(), std::nullopt);
    ASSERT_EQ(StartAll(policy), 1);
  }
  policy.OnWorkerExit(ExitedWith(1), kGoingOn, kNow);
  EXPECT_EQ(policy.exit_code(), 1);
  EXPECT_EQ(policy.gave_up_on(), "daemon (pid 42) exited with 1");
}

TEST(RestartPolicy, AWorkersExitCodeCountsOnlyIfTheCoordinatorGivesNoneInTime) {
  RestartPolicy policy = Running();
  policy.OnWorkerExit(ExitedWith(2), kGoingOn, kNow);
  EXPECT_FALSE(policy.ShouldStartWorker());
  policy.OnTick(kNow + RestartPolicy::kWindDown);
  EXPECT_EQ(policy.exit_code(), std::nullopt);

  RestartPolicy answered = policy;
  answered.OnCoordinatorExit(ExitedWith(3), kEnded);
  answered.OnTick(kNow + absl::Hours(1));
  EXPECT_EQ(answered.exit_code(), 3);

  policy.OnTick(kNow + RestartPolicy::kWindDown + absl::Milliseconds(1));
  EXPECT_EQ(policy.exit_code(), 2);
}

TEST(RestartPolicy, ACoordinatorKilledAtTheRunsEndIsRestartedToGiveTheExitCode) {
  RestartPolicy policy = Running();
  policy.OnWorkerExit(ExitedWith(0), kEnded, kNow);
  policy.OnCoordinatorExit(Killed(), kEnded);
  policy.OnWorkerExit(ExitedWith(0), kEnded, kNow);
  policy.OnTick(kNow + absl::Hours(1));
  EXPECT_EQ(policy.exit_code(), std::nullopt);
  EXPECT_TRUE(policy.ShouldStartCoordinator());
}

TEST(RestartPolicy, TheFirstSignalWaitsForACheckpointAndTheSecondDoesNot) {
  RestartPolicy policy = Running();
  EXPECT_TRUE(policy.OnStopSignal(1, kNow));
  policy.OnTick(kNow + absl::Seconds(35));
  EXPECT_EQ(policy.exit_code(), std::nullopt);

  RestartPolicy late = policy;
  late.OnTick(kNow + absl::Seconds(36));
  EXPECT_EQ(late.exit_code(), 1);

  EXPECT_FALSE(policy.OnStopSignal(2, kNow));
  EXPECT_EQ(policy.exit_code(), 1);
}

TEST(RestartPolicy, NothingIsRestartedAfterASignal) {
  RestartPolicy policy = Running();
  policy.OnStopSignal(1, kNow);
  policy.OnWorkerExit(ExitedWith(1), kGoingOn, kNow);
  policy.OnCoordinatorExit(ExitedWith(1), kGoingOn);
  EXPECT_FALSE(policy.ShouldStartWorker());
  EXPECT_FALSE(policy.ShouldStartCoordinator());
  policy.OnTick(kNow);
  EXPECT_EQ(policy.exit_code(), 1);
}

TEST(RestartPolicy, ASignalBeforeTheRunBeginsExitsAtOnce) {
  RestartPolicy policy(Faults(0));
  policy.OnCoordinatorStarted();
  EXPECT_FALSE(policy.OnStopSignal(1, kNow));
  EXPECT_EQ(policy.exit_code(), 1);
}

}  // namespace
}  // namespace lockstep
