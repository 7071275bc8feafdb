// Hosts that are unfit, cut off or without their storage, as transcripts.
#include "coordinator/core/run_fixture.h"

namespace lockstep {
namespace {

using testing::HasSubstr;
using testing::Not;

constexpr char kUnfit[] = "failed {lasting: true message: 'no data'}";

// A host's name is also its beacon's address.
class HostsTest : public RunTest {
 protected:
  std::string Arrive(StreamId stream, const std::string& host) {
    return Say(stream, absl::StrCat("join {takes_checkups: true host: '", host,
                                    "' incarnation: ", stream, " pid: ", stream, "}"));
  }
  std::string Answer(StreamId stream, const std::string& result, int number = 1) {
    return Say(stream, absl::StrCat("checkup {number: ", number, " ", result, "}"));
  }
  std::string Enlist(StreamId stream, const std::string& host, bool on_cpu = true) {
    Arrive(stream, host);
    return Answer(stream, absl::StrCat("passed {address: '", host,
                                       "' carries_collectives: ", on_cpu ? "true" : "false", "}"));
  }
  void StartOnTwoHosts(const std::string& yaml = "", bool on_cpu = true) {
    Create(yaml);
    Enlist(1, "a", on_cpu);
    Enlist(2, "b", on_cpu);
    Both("ready {}");
  }

  // Lets time pass while the holders answer each survey. `cuts` has whom each of them cannot reach.
  void Stall(absl::Duration time, const std::map<StreamId, std::set<std::string>>& cuts) {
    for (; time > absl::ZeroDuration(); time -= RunClock::kLongestTick) {
      for (const auto& [stream, hosts] : cuts) {
        std::string result = absl::StrCat("survey {number: ", survey_.number());
        for (int i = 0; i < survey_.beacons_size(); ++i) {
          if (hosts.contains(survey_.beacons(i).address()))
            absl::StrAppend(&result, " unreachable: ", i);
        }
        Say(stream, result + "}");
      }
      Pass(RunClock::kLongestTick, {{cuts.begin()->first, "heartbeat {}"}});
    }
  }
};

TEST_F(HostsTest, AWorkerGetsNoRankUntilItsCheckupHasPassed) {
  Create("");
  Enlist(1, "a");
  EXPECT_EQ(Arrive(2, "b"), "to 2: dismissal; to 2: checkup");
  EXPECT_EQ(Answer(2, kUnfit), "to 2: exit 1");
  EXPECT_THAT(run_->Status().detail(), HasSubstr("on b) cannot run the job: no data"));
  EXPECT_THAT(Enlist(3, "c"), HasSubstr("to 3: rank 1"));
}

TEST_F(HostsTest, AHostThatHasFailedIsTheLastChoice) {
  StartOnTwoHosts();
  Say(2, "failure {kind: KIND_OWN}");
  Enlist(3, "b");  // With no other, it gets the rank.
  Enlist(4, "b");
  Enlist(5, "c");
  EXPECT_THAT(Say(3, "failure {kind: KIND_OWN}"), HasSubstr("to 5: rank 1"));
}

TEST_F(HostsTest, AFaultThatEveryHostHasIsTheJobsOnceBetterHostsHaveHadTimeToCome) {
  StartOnTwoHosts();
  Both(Vote());
  EXPECT_THAT(Say(2, "failure {kind: KIND_OWN lasting: true}"), HasSubstr("to 1: checkup"));
  Answer(1, kUnfit, /*number=*/2);
  Pass(absl::Seconds(19), {{9, "heartbeat {}"}});
  EXPECT_FALSE(stored().has_finish());
  Pass(absl::Seconds(2), {{9, "heartbeat {}"}});
  EXPECT_EQ(stored().finish().outcome(), v1::OUTCOME_BAD_INPUT);
  EXPECT_THAT(stored().finish().message(), HasSubstr("no data"));
}

TEST_F(HostsTest, ABadStandbyDoesNotEndARunWhoseHostsAreRestarting) {
  StartOnTwoHosts();
  Both(Vote());
  Say(1, "failure {kind: KIND_OWN}");
  run_->OnStreamClosed(2);
  for (StreamId stream = 3; stream < 30; ++stream) {
    if (stream == 16) Restart();
    Arrive(stream, "bad");
    Answer(stream, kUnfit);
    Pass(absl::Seconds(2), {{99, "heartbeat {}"}});
  }
  EXPECT_FALSE(stored().has_finish());
  Enlist(30, "a");
  EXPECT_THAT(Enlist(31, "b"), HasSubstr("to 31: rank 1"));
}

TEST_F(HostsTest, AnOutageThatEveryHostSeesIsWaitedFor) {
  Create("");
  for (StreamId stream = 1; stream < 30; ++stream) {
    Arrive(stream, "a");
    Answer(stream, "failed {message: 'HTTP 503'}");
    Pass(absl::Seconds(2), {{99, "heartbeat {}"}});
  }
  EXPECT_FALSE(stored().has_finish());
}

TEST_F(HostsTest, WhatOneHostRefusesDoesNotEndARunThatHasTrained) {
  StartOnTwoHosts();
  Both(Vote());
  EXPECT_THAT(Say(2, "failure {kind: KIND_BAD_INPUT}"), HasSubstr("to 2: exit 1"));
  EXPECT_FALSE(stored().has_finish());
}

TEST_F(HostsTest, WithDeviceAutoAHostWithoutAGpuGivesWayToOnesThatHaveOne) {
  Create("");
  Enlist(1, "a", /*on_cpu=*/false);
  EXPECT_EQ(Enlist(2, "b"), "to 2: exit 1");
  EXPECT_THAT(Enlist(3, "c", /*on_cpu=*/false), HasSubstr("to 3: rank 1"));
}

TEST_F(HostsTest, AStandbyShowsWhichOfTwoHostsIsCutOff) {
  StartOnTwoHosts();
  Stall(absl::Seconds(7), {{1, {"b", "c"}}, {2, {"a"}}});
  EXPECT_THAT(run_->Status().partition(), HasSubstr("is cut off from"));
  EXPECT_THAT(events_, Not(HasSubstr("loss")));
  Enlist(3, "c");
  Stall(absl::Seconds(7), {{1, {"b", "c"}}, {2, {"a"}}, {3, {}}});
  EXPECT_THAT(events_,
              HasSubstr("(pid 1 on a) has to go, since host a (a) is cut off from b (b), c"));
  EXPECT_THAT(events_, Not(HasSubstr("on b) has to go")));
}

TEST_F(HostsTest, ALongStepOnAWholeNetworkBlamesNoOne) {
  StartOnTwoHosts();
  Stall(absl::Seconds(60), {{1, {}}, {2, {}}});
  EXPECT_GT(survey_.number(), 1);
  EXPECT_EQ(run_->Status().state(), v1::STATE_TRAINING);
}

TEST_F(HostsTest, OnGpusOnlyBeaconsThatHaveWorkedCount) {
  StartOnTwoHosts("", /*on_cpu=*/false);
  Stall(absl::Seconds(30), {{1, {"b"}}, {2, {"a"}}});
  EXPECT_EQ(run_->Status().partition(), "");
  Stall(absl::Seconds(30), {{1, {}}, {2, {}}});
  Stall(absl::Seconds(30), {{1, {"b"}}, {2, {"a"}}});
  EXPECT_NE(run_->Status().partition(), "");
}

TEST_F(HostsTest, AHostThatAloneCannotWriteShardsIsReplacedButAnOutageCostsNoWorker) {
  StartOnTwoHosts("checkpoint: {every_steps: 1}");
  Enlist(3, "c");
  for (const int number : {1, 2, 3}) {
    Both(Vote());
    Both(absl::StrCat("shard {error: 'down' number: ", number, "}"));
  }
  EXPECT_THAT(events_, Not(HasSubstr("loss")));
  Both(Vote());
  Say(1, "shard {number: 4 written {}}");
  EXPECT_THAT(Say(2, "shard {number: 4 error: 'EIO'}"), HasSubstr("to 3: rank 1"));
}

TEST_F(HostsTest, AHostWithAllRanksIsLeftIfTheCoordinatorCanWriteButOnlyOnce) {
  Create("checkpoint: {every_steps: 1}");
  for (const StreamId stream : {1, 2}) Enlist(stream, "a");
  Both("ready {}");
  for (const StreamId stream : {3, 4}) Enlist(stream, "b");
  const auto fail_three = [&](int first, bool coordinator_writes) {
    for (int number = first; number < first + 3; ++number) {
      Both(Vote());
      if (coordinator_writes) run_->OnStorageSeen(/*usable=*/true);
      if (Both(absl::StrCat("shard {error: 'EROFS' number: ", number, "}")).find("exit") !=
          std::string::npos)
        return;
    }
  };
  fail_three(1, /*coordinator_writes=*/false);
  EXPECT_THAT(events_, Not(HasSubstr("loss")));
  fail_three(4, /*coordinator_writes=*/true);
  EXPECT_THAT(events_, HasSubstr("on a) cannot write checkpoints"));
  Enlist(5, "a");
  Both("ready {}");
  fail_three(1, /*coordinator_writes=*/true);
  EXPECT_THAT(events_, HasSubstr("checkpoint of step 3 failed"));
  EXPECT_THAT(events_, Not(HasSubstr("on b) cannot")));
}

TEST_F(HostsTest, AHostWhoseShardsTheCoordinatorDoesNotSeeIsReplaced) {
  StartOnTwoHosts("checkpoint: {every_steps: 1}");
  Enlist(3, "c");
  commit_ = HostError("/checkpoints/rank-1: this host sees no such file");
  for (const int number : {1, 2}) {
    Both(Vote());
    Say(1, absl::StrCat("shard {written {file: 'rank-0'} number: ", number, "}"));
    Say(2, absl::StrCat("shard {written {file: 'rank-1'} number: ", number, "}"));
  }
  EXPECT_THAT(events_, HasSubstr("on b) cannot write checkpoints: /checkpoints/rank-1"));
}

TEST_F(HostsTest, AWorkerWhoseProbeDoesNotArriveGetsNoRank) {
  Create("");
  Enlist(1, "a");
  Arrive(2, "b");
  EXPECT_EQ(Answer(2, "passed {carries_collectives: true} probe: 7"), "to 2: exit 1");
  seen_ = PassingError("the coordinator's own disk hangs");
  Arrive(3, "c");
  EXPECT_THAT(Answer(3, "passed {carries_collectives: true} probe: 7"), HasSubstr("to 3: rank 1"));
}

TEST_F(HostsTest, DamageThatTheCoordinatorDoesNotSeeIsTheHostsFault) {
  StartOnTwoHosts("checkpoint: {every_steps: 1}");
  Both(Vote());
  Both("shard {number: 1 written {}}");
  Replace();
  Enlist(4, "c");
  seen_ = absl::OkStatus();
  EXPECT_THAT(Say(3, "failure {kind: KIND_DAMAGED_CHECKPOINT message: 'cut'}"),
              testing::ContainsRegex("to 3: exit 1.*to 4: rank 1 from step 1"));
  EXPECT_THAT(events_, Not(HasSubstr("checkpoint_damaged")));
}

TEST_F(HostsTest, ACheckpointThatOnlyTheCoordinatorCanReadIsPassedOverUnlessItIsTheLast) {
  StartOnTwoHosts("checkpoint: {every_steps: 1}");
  for (const int number : {1, 2}) {
    Both(Vote());
    Both(absl::StrCat("shard {written {} number: ", number, "}"));
  }
  Replace();
  seen_ = absl::OkStatus();
  const std::string damage = "failure {kind: KIND_DAMAGED_CHECKPOINT message: 'cut'}";
  Say(3, damage);
  EXPECT_THAT(Enlist(4, "c"), HasSubstr("from step 2"));
  EXPECT_THAT(Say(4, damage), HasSubstr("from step 1"));
  for (const StreamId stream : {4, 5, 6}) {
    Say(stream, damage);
    EXPECT_THAT(Enlist(stream + 1, "c"), HasSubstr("from step 1"));
  }
}

TEST_F(HostsTest, AProbeThatDoesNotArriveKeepsOutNoHostThatHasTrained) {
  StartOnTwoHosts();
  Say(2, "failure {kind: KIND_OWN}");
  Arrive(3, "b");
  EXPECT_THAT(Answer(3, "passed {carries_collectives: true} probe: 7"), HasSubstr("to 3: rank 1"));
}

TEST_F(HostsTest, OneBadHostThatJoinsFirstDoesNotEndAResumedRun) {
  StartOnTwoHosts();
  Both(Vote());
  Run::Setup resumed = record_->Open();
  resumed.membership.clear_ranks();
  run_.emplace(resumed, now_);
  const auto fail_on = [&](StreamId stream, const std::string& host) {
    Arrive(stream, host);
    Answer(stream, kUnfit);
    Pass(absl::Seconds(15), {{99, "heartbeat {}"}});
  };
  for (const StreamId stream : {3, 4, 5}) fail_on(stream, "bad");
  EXPECT_FALSE(stored().has_finish());
  fail_on(6, "other");
  EXPECT_EQ(stored().finish().outcome(), v1::OUTCOME_BAD_INPUT);
}

TEST_F(HostsTest, ACheckupThatHangsIsNamed) {
  Create("faults: {step_timeout: 30s}");
  Arrive(1, "a");
  Pass(absl::Seconds(21), {{1, "heartbeat {}"}});
  EXPECT_THAT(run_->Status().detail(), HasSubstr("on a) has been checking its device and files"));
  Pass(absl::Seconds(10), {{1, "heartbeat {}"}});
  EXPECT_THAT(stored().finish().message(), HasSubstr("on a) has been checking"));
}

TEST_F(HostsTest, AMountThatTheCoordinatorLacksTooCostsNoWorker) {
  StartOnTwoHosts("checkpoint: {every_steps: 1}");
  const auto fail_three = [&](int first, std::optional<bool> usable) {
    for (int number = first; number < first + 3; ++number) {
      Both(Vote());
      if (usable) run_->OnStorageSeen(*usable);
      Both(absl::StrCat("shard {error: 'no mark' lost_storage: true number: ", number, "}"));
    }
  };
  fail_three(1, /*usable=*/std::nullopt);  // The coordinator's look has not come back.
  fail_three(4, /*usable=*/false);
  EXPECT_THAT(events_, Not(HasSubstr("loss")));
  fail_three(7, /*usable=*/true);
  EXPECT_THAT(events_, HasSubstr("cannot write checkpoints"));
}

TEST_F(RunTest, ACheckpointByTimeFollowsTheLastCommitThroughARestart) {
  Start("checkpoint: {every_steps: 0, every: 5s}");
  const std::map<StreamId, std::string> both = {{1, "heartbeat {}"}, {2, "heartbeat {}"}};
  Pass(absl::Seconds(5), both);
  EXPECT_THAT(Both(Vote()), HasSubstr("checkpoint"));
  Both("shard {number: 1 written {}}");
  Pass(absl::Seconds(4), both);
  Restart();
  Join(1);
  Join(2);
  EXPECT_THAT(Both(Vote()), Not(HasSubstr("checkpoint")));
  Pass(absl::Seconds(1), both);
  EXPECT_THAT(Both(Vote()), HasSubstr("checkpoint"));
}

TEST_F(RunTest, ACheckpointThatFailsIsTriedAgainAtALaterStep) {
  Start("checkpoint: {every_steps: 0}");
  Both(Vote());
  ASSERT_OK(run_->OnCommand(v1::CommandRequest::KIND_CHECKPOINT));
  Both(Vote());
  Both("shard {number: 1 error: 'EIO'}");
  EXPECT_THAT(events_, HasSubstr("EIO. Training goes on."));
  EXPECT_THAT(Both(Vote()), Not(HasSubstr("checkpoint")));
  Pass(absl::Seconds(1), {{1, "heartbeat {}"}});
  EXPECT_THAT(Both(Vote()), HasSubstr("checkpoint"));
}

TEST_F(RunTest, ACheckpointThatFailsInAPauseIsSaidToBeTriedAgain) {
  Start("");
  ASSERT_OK(run_->OnCommand(v1::CommandRequest::KIND_PAUSE));
  Both(Vote());
  Both("ready {round: 1}");
  Both("shard {number: 1 error: 'EIO'}");
  EXPECT_THAT(events_, HasSubstr("EIO. It will be tried again."));
}

TEST_F(RunTest, ACheckpointThatFailsInAGracePeriodPromisesNothing) {
  Start("");
  Say(2, "leaving {}");
  Both(Vote());
  Both("ready {round: 1}");
  Both("shard {number: 1 error: 'EIO'}");
  EXPECT_THAT(events_, HasSubstr("EIO.\n"));
  EXPECT_THAT(events_, HasSubstr("with no new checkpoint"));
}

TEST_F(RunTest, APatientDrainOutlastsTheGracePeriod) {
  Start("faults: {grace_period: 1s}");
  Say(2, "leaving {patient: true}");
  Pass(absl::Seconds(30), {{1, "heartbeat {}"}, {2, "heartbeat {}"}});
  Both(Vote());
  Both("shard {number: 1 written {}}");
  EXPECT_THAT(events_, HasSubstr("with step 1 saved"));
}

TEST_F(RunTest, APatientDrainWaitsForACheckpointThatOutlastsTheStepTimeout) {
  Start("faults: {step_timeout: 5s}");
  Say(2, "leaving {patient: true}");
  Both(Vote());
  Both("ready {round: 1}");
  Pass(absl::Seconds(30), {{1, "heartbeat {}"}, {2, "heartbeat {}"}});
  Both("shard {number: 1 written {}}");
  EXPECT_THAT(events_, HasSubstr("with step 1 saved"));
}

TEST_F(RunTest, APatientDrainTriesAFailedCheckpointAgain) {
  Start("");
  Say(2, "leaving {patient: true}");
  Both(Vote());
  Both("ready {round: 1}");
  Both("shard {number: 1 error: 'EIO'}");
  Pass(absl::Seconds(2), {{1, "heartbeat {}"}, {2, "heartbeat {}"}});
  Both("shard {number: 2 written {}}");
  EXPECT_THAT(events_, HasSubstr("with step 1 saved"));
}

}  // namespace
}  // namespace lockstep
