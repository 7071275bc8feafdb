#include "worker/link/deadlines.h"

#include "base/testing.h"

namespace lockstep {
namespace {

using absl::Milliseconds;
using absl::Seconds;

constexpr Deadlines::WorkerState kSignalledWithWork = {.signalled = true, .holds_work = true};
constexpr Deadlines::WorkerState kSignalledIdle = {.signalled = true};

// The outage is 60 s, and the grace period 20 s.
Deadlines Welcomed(absl::Duration heartbeat_timeout = Seconds(8)) {
  v1::FaultSpec faults;
  faults.mutable_heartbeat_timeout()->set_seconds(
      absl::IDivDuration(heartbeat_timeout, Seconds(1), &heartbeat_timeout));
  faults.mutable_heartbeat_timeout()->set_nanos(absl::ToInt64Nanoseconds(heartbeat_timeout));
  faults.mutable_coordinator_outage()->set_seconds(60);
  faults.mutable_grace_period()->set_seconds(20);
  Deadlines deadlines("host:1", Seconds(5));
  deadlines.OnStreamOpened();
  deadlines.OnWelcome(faults);
  return deadlines;
}

int HeartbeatsIn(absl::Duration time, Deadlines deadlines) {
  int count = 0;
  for (absl::Duration now; now < time; now += deadlines.TickPeriod())
    count += deadlines.Tick(deadlines.TickPeriod(), {}).heartbeat ? 1 : 0;
  return count;
}

TEST(Deadlines, HeartbeatsComeEverySecondAndFourTimesInATimeout) {
  EXPECT_EQ(HeartbeatsIn(Seconds(3), Deadlines("host:1", Seconds(5))), 3);
  EXPECT_EQ(HeartbeatsIn(Seconds(3), Welcomed(Seconds(8))), 3);
  EXPECT_EQ(HeartbeatsIn(Seconds(2), Welcomed(Seconds(2))), 4);
  EXPECT_EQ(HeartbeatsIn(Milliseconds(40), Welcomed(Milliseconds(40))), 4);
}

TEST(Deadlines, ASilentStreamIsReplacedBeforeTheCoordinatorWouldDropTheWorker) {
  Deadlines deadlines = Welcomed(Seconds(8));
  EXPECT_FALSE(deadlines.Tick(Seconds(6), {}).new_stream);
  deadlines.OnMessage();
  EXPECT_FALSE(deadlines.Tick(Seconds(6), {}).new_stream);
  EXPECT_TRUE(deadlines.Tick(Milliseconds(1), {}).new_stream);
  deadlines.OnStreamEnded("cancelled");
  EXPECT_FALSE(deadlines.Tick(Seconds(1), {}).new_stream);
  deadlines.OnStreamOpened();
  EXPECT_FALSE(deadlines.Tick(Seconds(6), {}).new_stream);
}

TEST(Deadlines, AStreamWaitsTenSecondsForItsWelcome) {
  Deadlines deadlines("host:1", Seconds(60));
  deadlines.OnStreamOpened();
  EXPECT_FALSE(deadlines.Tick(Seconds(10), {}).new_stream);
  EXPECT_TRUE(deadlines.Tick(Milliseconds(1), {}).new_stream);
}

TEST(Deadlines, TheConnectTimeoutNamesTheAddressAndTheLastError) {
  Deadlines deadlines("host:1", Seconds(5));
  deadlines.OnStreamEnded("nothing listens there");
  EXPECT_EQ(deadlines.Tick(Seconds(5), {}).give_up, std::nullopt);
  EXPECT_EQ(deadlines.Tick(Milliseconds(1), {}).give_up,
            "no coordinator answered at host:1 in 5s (nothing listens there). Check "
            "--coordinator, and that it is running.");
}

TEST(Deadlines, OnlyAMessageEndsAnOutage) {
  Deadlines deadlines = Welcomed();
  EXPECT_EQ(deadlines.Tick(Seconds(60), {}).give_up, std::nullopt);
  deadlines.OnMessage();
  EXPECT_EQ(deadlines.Tick(Seconds(60), {}).give_up, std::nullopt);
  deadlines.OnStreamEnded("it broke");
  deadlines.OnStreamOpened();
  EXPECT_EQ(deadlines.Tick(Milliseconds(1), {}).give_up,
            "the coordinator has been silent for 1m (faults.coordinator_outage)");
}

TEST(Deadlines, ASignalBeforeTheWelcomeStopsAtOnce) {
  Deadlines deadlines("host:1", Seconds(5));
  deadlines.OnStreamOpened();
  EXPECT_EQ(deadlines.Tick(Milliseconds(1), kSignalledIdle).give_up, "stopped by a signal");
}

TEST(Deadlines, ASignalWithNoCoordinatorStopsOnlyAnIdleWorker) {
  Deadlines deadlines = Welcomed();
  EXPECT_EQ(deadlines.Tick(Seconds(1), kSignalledIdle).give_up, std::nullopt);
  deadlines.OnStreamEnded("it broke");
  EXPECT_EQ(deadlines.Tick(Seconds(1), kSignalledWithWork).give_up, std::nullopt);
  EXPECT_EQ(deadlines.Tick(Seconds(1), kSignalledIdle).give_up, "stopped by a signal");
}

TEST(Deadlines, TheGracePeriodRunsFromTheSignal) {
  Deadlines deadlines = Welcomed();
  deadlines.Tick(Seconds(30), {});
  EXPECT_EQ(deadlines.Tick(Seconds(20), kSignalledWithWork).give_up, std::nullopt);
  EXPECT_EQ(deadlines.Tick(Milliseconds(1), kSignalledWithWork).give_up,
            "stopped by a signal, with no checkpoint in faults.grace_period");
}

TEST(Deadlines, RetriesBackOffWithTheSilence) {
  Deadlines deadlines = Welcomed();
  EXPECT_EQ(deadlines.RetryPause(), Milliseconds(25));
  deadlines.Tick(Milliseconds(800), {});
  EXPECT_EQ(deadlines.RetryPause(), Milliseconds(100));
  deadlines.Tick(Seconds(30), {});
  EXPECT_EQ(deadlines.RetryPause(), Milliseconds(300));
}

}  // namespace
}  // namespace lockstep
