// Heals, rescues and resizes, as transcripts.
#include "absl/strings/str_replace.h"
#include "coordinator/core/run_fixture.h"

namespace lockstep {
namespace {

using testing::HasSubstr;
using testing::Not;

class HealingTest : public RunTest {
 protected:
  std::string Arrive(StreamId stream, const std::string& host = "a") {
    return Say(stream, absl::StrCat("join {keeps_state: true job_version: 4 host: '", host,
                                    "' incarnation: ", stream, " pid: ", stream, "}"));
  }

  // Workers 1 and up take the ranks in order, and apply step 1.
  void Train(const std::string& yaml, const std::string& hosts = "aaaaaaaa") {
    Create(yaml);
    for (int rank = 0; rank < WorldSize(record_->stored().job.spec().parallel()); ++rank)
      Arrive(rank + 1, hosts.substr(rank, 1));
    All("ready {}");
    All(Vote());
  }

  // Every holder says `text`. Returns the transcript that follows the last.
  std::string All(const std::string& text) {
    last_ = record_->stored().membership;
    for (const v1::Join& holder : last_.ranks()) Hear(holder.incarnation(), text);
    return Transcript();
  }

  // `witness` notices the death, which ends the generation.
  void Kill(StreamId victim, StreamId witness) {
    run_->OnStreamClosed(victim);
    Say(witness, "failure {kind: KIND_PEER_LOST}");
  }

  // Each reports the run's state, for its rank in the last generation that All() spoke to.
  std::string Report(const std::vector<StreamId>& survivors, uint32_t crc32c = 7) {
    for (const StreamId stream : survivors) {
      const auto holder = std::ranges::find(last_.ranks(), stream, &v1::Join::incarnation);
      Hear(stream,
           absl::StrCat("holding {generation: ", record_->stored().membership.generation(),
                        " rank: ", holder - last_.ranks().begin(), " data: ", last_.data(),
                        " crc32c: ", crc32c, " state {lineage: ", last_.state().lineage(),
                        " updates: ", stored().cursor().at().decision().adam_count(), "}}"));
    }
    return Transcript();
  }

  std::string Rescued(StreamId stream, const std::string& result = "written {}") {
    return Say(stream, absl::StrCat("rescued {folder: '", rescue_.folder(),
                                    "' shard {number: ", rescue_.number(), " ", result, "}}"));
  }

  void Wait(absl::Duration time, StreamId talker = 1) { Pass(time, {{talker, "heartbeat {}"}}); }
  double Seconds(v1::TimeUse use) const {
    v1::Totals totals = run_->Status().totals();
    return (*totals.mutable_seconds())[use];
  }

  v1::Membership last_;
};

TEST_F(HealingTest, SurvivorsKeepTheirRanksAndOnlyTheOpenStepIsOrderedAgain) {
  Train("parallel: {tensor: 2, data: 2}");
  Kill(2, 1);
  EXPECT_EQ(Arrive(5), "to 5: dismissal");
  EXPECT_EQ(Report({1, 3}), "");
  EXPECT_EQ(
      Report({4}),
      "to 1: rank 0 heals; to 5: rank 1 heals 3>1; to 3: rank 2 heals; to 4: rank 3 heals 3>1");
  EXPECT_EQ(All("ready {}"), "to 1,5,3,4: order, step 2 at scale 8");
  EXPECT_THAT(events_, HasSubstr("rank 1 healed from rank 3, with 0 steps to redo"));
}

TEST_F(HealingTest, SuccessorsTakeTheRanksOnTheirOwnHosts) {
  Train("parallel: {tensor: 2, data: 2}", "aabb");
  run_->OnStreamClosed(4);
  Kill(1, 2);
  Arrive(5, "c");
  Arrive(6, "b");
  Wait(kReconnectWindow, 2);
  EXPECT_THAT(Report({2, 3}), HasSubstr("to 6: rank 3 heals 1>3"));
}

TEST_F(HealingTest, WithNoCopyLeftTheRanksLoadAndTheRecordSaysWhy) {
  Train("parallel: {data: 2, zero: 1}");
  Kill(2, 1);
  Arrive(3);
  Report({1});
  Wait(kReconnectWindow);
  All("ready {}");
  EXPECT_THAT(events_, HasSubstr("with 1 steps to redo"));
  EXPECT_THAT(events_,
              HasSubstr("no second copy of what rank 1 held. A smaller parallel.zero_group"));
}

TEST_F(HealingTest, ANewCoordinatorWaitsForTheOnlySurvivor) {
  Train("");
  Kill(2, 1);
  Restart();
  Arrive(3);
  EXPECT_EQ(Arrive(4), "to 4: dismissal");
  Arrive(1);
  EXPECT_EQ(Report({1}), "");  // This coordinator does not know that worker 2 is dead.
  Pass(absl::Seconds(10), {{1, "heartbeat {}"}, {3, "heartbeat {}"}, {4, "heartbeat {}"}});
  EXPECT_THAT(All("ready {}"), HasSubstr("to 1,3: order"));
  EXPECT_THAT(events_, HasSubstr("rank 1 healed from rank 0, with 0 steps to redo"));
}

TEST_F(HealingTest, TheFirstSurvivorToReconnectNeitherHealsNorSavesAlone) {
  Train("{parallel: {data: 3}, batch: {global: 3}}");
  Kill(3, 1);
  Restart();
  for (const StreamId stream : {2, 4, 5}) Arrive(stream);
  EXPECT_EQ(Report({2}, /*crc32c=*/8), "");
  Wait(absl::Seconds(2), 2);
  EXPECT_FALSE(run_->Status().checkpoint_under_way());
  Arrive(1);
  EXPECT_THAT(Report({1}), HasSubstr("from step 0"));
  EXPECT_THAT(events_, HasSubstr("audit_failed"));
}

TEST_F(HealingTest, OfTwoStreamsThatCloseOneMayBeASurvivors) {
  Train("{parallel: {data: 3}, batch: {global: 3}}");
  Arrive(4);
  Arrive(5);
  run_->OnStreamClosed(2);
  Kill(3, 1);
  EXPECT_EQ(Report({1}), "");
  Wait(kReconnectWindow);
  EXPECT_EQ(run_->phase(), RunPhase::kLoading);
}

TEST_F(HealingTest, ARescueThatALateSurvivorDisputesIsDroppedIfTheRunCanGoBack) {
  const auto dispute = [&](const std::string& checkpoints, bool saved_before) {
    Train(absl::StrCat("{parallel: {data: 3}, batch: {global: 3}, audit: {every_steps: 1}, ",
                       "checkpoint: ", checkpoints, "}"));
    if (saved_before) {
      EXPECT_OK(run_->OnCommand(v1::CommandRequest::KIND_CHECKPOINT));
      All(Vote());
      All("shard {number: 1 written {}}");
      All(Vote());
    }
    run_->OnStreamClosed(2);
    Kill(3, 1);
    Report({1});
    Wait(absl::Seconds(1));
    EXPECT_THAT(Rescued(1), HasSubstr("commit"));
    Arrive(2);
    events_.clear();
    Report({2}, /*crc32c=*/8);
    return Arrive(4);
  };
  EXPECT_THAT(dispute("{keep: 1}", /*saved_before=*/false), HasSubstr("rank 0 from step 0"));
  EXPECT_THAT(dispute("{keep: 2}", /*saved_before=*/true), HasSubstr("rank 0 from step 2"));
  EXPECT_THAT(events_, HasSubstr("The checkpoint of that step is dropped"));
  EXPECT_EQ(stored().totals().checkpoint_step(), 2);
  EXPECT_THAT(dispute("{keep: 1}", /*saved_before=*/true), HasSubstr("rank 0 from step 3"));
  EXPECT_THAT(events_, HasSubstr("may have the fault too"));
}

TEST_F(HealingTest, ADrainSpendsHalfOfItsGraceOnSurvivorsThatMayReturn) {
  Train("{parallel: {data: 3}, batch: {global: 3}, faults: {grace_period: 4s}}");
  Kill(3, 1);
  Restart();
  Arrive(1);
  run_->OnStopSignal(/*patient=*/false);
  EXPECT_EQ(Report({1}), "");
  Wait(absl::Seconds(2));
  EXPECT_THAT(Rescued(1), HasSubstr("commit"));
}

TEST_F(HealingTest, TheWaitForSurvivorsMayOutlastTheStepTimeoutAndIsExplained) {
  Train("faults: {step_timeout: 2s}");
  Kill(2, 1);
  Restart();
  Arrive(1);
  Arrive(3);
  Report({1});
  EXPECT_THAT(run_->Status().detail(), HasSubstr("may still reconnect"));
  Pass(absl::Seconds(10), {{1, "heartbeat {}"}, {3, "heartbeat {}"}});
  EXPECT_EQ(run_->phase(), RunPhase::kLoading);
}

TEST_F(HealingTest, APausedRunThatGivesUpDoesNotWaitForEverForACheckup) {
  Train(
      "{parallel: {data: 3}, batch: {global: 3}, faults: {max_restarts: 0, "
      "step_timeout: 2s}}");
  ASSERT_OK(run_->OnCommand(v1::CommandRequest::KIND_PAUSE));
  Say(3, "failure {kind: KIND_OWN lasting: true}");
  run_->OnStreamClosed(1);
  Say(1, "join {keeps_state: true takes_checkups: true job_version: 4 incarnation: 1}");
  Report({1, 2});
  EXPECT_TRUE(run_->Status().checkpoint_under_way());
  Wait(absl::Seconds(3));
  EXPECT_THAT(stored().finish().message(), HasSubstr("faults.max_restarts"));
}

TEST_F(HealingTest, ARunThatGivesUpSavesFirstAndTakesNoSuccessor) {
  for (const bool written : {true, false}) {
    Train("faults: {max_restarts: 0}");
    Kill(2, 1);
    Arrive(3);
    EXPECT_EQ(Report({1}), "to 1: rescue 0/1");
    EXPECT_THAT(Rescued(1, written ? "written {}" : "error: 'disk full'"), HasSubstr("exit 1"));
    EXPECT_EQ(record_->stored().checkpoints.checkpoints_size(), written ? 1 : 0);
    EXPECT_THAT(stored().finish().message(), HasSubstr("faults.max_restarts"));
  }
}

// No collective breaks, as when the ranks have voted or NCCL does not notice.
TEST_F(HealingTest, APauseDoesNotWaitOutTheHeartbeatOfAHolderThatHasACopy) {
  Train("faults: {max_restarts: 0}");
  run_->OnStreamClosed(2);
  ASSERT_OK(run_->OnCommand(v1::CommandRequest::KIND_PAUSE));
  EXPECT_EQ(run_->Status().state(), v1::STATE_SAVING);
  Wait(kReconnectWindow);
  EXPECT_EQ(Report({1}), "to 1: rescue 0/1");
  Rescued(1);
  EXPECT_EQ(run_->Status().state(), v1::STATE_PAUSED);
}

TEST_F(HealingTest, ADrainWaitsForAnAbsentHolderThatHasNoCopy) {
  Train("parallel: {zero: 1}");
  run_->OnStreamClosed(2);
  run_->OnStopSignal(/*patient=*/false);
  Wait(absl::Seconds(5));
  EXPECT_EQ(run_->phase(), RunPhase::kStepping);
}

TEST_F(HealingTest, ARescueBehindACheckupThatHangsDoesNotOutlastTheStepTimeout) {
  Train("faults: {step_timeout: 2s}");
  Kill(2, 1);
  run_->OnStreamClosed(1);
  Say(1, "join {keeps_state: true takes_checkups: true job_version: 4 incarnation: 1}");
  Report({1});
  Wait(absl::Seconds(1));
  EXPECT_TRUE(run_->Status().checkpoint_under_way());
  Wait(absl::Seconds(3));
  EXPECT_EQ(stored().finish().outcome(), v1::OUTCOME_FAILED);
}

TEST_F(HealingTest, NoRankIsASourceAfterAFailedAuditEvenUnderANewCoordinator) {
  Train("");
  lockstep::Run::Setup setup = record_->Open();
  setup.tensor_names = {"w"};
  run_.emplace(setup, now_);
  Arrive(1);
  Arrive(2);
  Hear(1, Vote("digests {crc32c: 1}"));
  EXPECT_THAT(Say(2, Vote("digests {crc32c: 2}")), HasSubstr("to 1: rank 0 from step 0"));
  Restart();
  Arrive(1);
  Kill(2, 1);
  Arrive(3);
  EXPECT_THAT(Report({1}), Not(HasSubstr("heals")));
  All("ready {}");
  EXPECT_THAT(events_, HasSubstr("No heal from a peer, since an audit has failed."));
}

TEST_F(HealingTest, SurvivorsWhoseCopiesDifferNeitherHealNorSave) {
  Train("{parallel: {data: 3}, batch: {global: 3}}");
  Kill(3, 1);
  Report({1});
  Report({2}, /*crc32c=*/8);
  EXPECT_THAT(events_, HasSubstr("audit_failed: the audit after step 1 failed"));
  EXPECT_FALSE(run_->OnCommand(v1::CommandRequest::KIND_CHECKPOINT).ok());
  EXPECT_THAT(Arrive(4), HasSubstr("to 1: rank 0 from step 0"));
}

TEST_F(HealingTest, AfterTwoSpoiltCopiesTheStateGoesThroughACheckpoint) {
  Train("");
  Kill(2, 1);
  Arrive(3);
  for (int attempt = 0; attempt < 2; ++attempt) {
    EXPECT_THAT(Report({1}), HasSubstr("to 3: rank 1 heals 0>1"));
    Say(3, "failure {kind: KIND_BAD_COPY}");
    Say(3, absl::StrCat("holding {generation: ", attempt + 2, "}"));
  }
  EXPECT_EQ(Report({1}), "");
  Wait(absl::Seconds(1));
  EXPECT_THAT(Rescued(1), HasSubstr("to 3: rank 1 from step 1"));
}

TEST_F(HealingTest, AnImpossibleHoldingCountsAsNone) {
  Train("");
  Kill(2, 1);
  Arrive(3);
  Say(1, "holding {generation: 1 rank: 9 data: 2 state {lineage: 1 updates: 1}}");
  Wait(kReconnectWindow);
  EXPECT_FALSE(record_->stored().membership.has_healing());
  EXPECT_EQ(run_->phase(), RunPhase::kLoading);
}

TEST_F(HealingTest, ASurvivorThatNeverReportsIsFenced) {
  Train("faults: {step_timeout: 2s}");
  Kill(2, 1);
  Wait(absl::Milliseconds(2500));
  EXPECT_THAT(events_, HasSubstr("(pid 1 on a) has not left its last step in 2s"));
}

TEST_F(HealingTest, SurvivorsShareARescueThatAnOperatorNeedNotWaitFor) {
  Train("{parallel: {data: 3}, batch: {global: 3}}");
  Kill(2, 1);
  EXPECT_EQ(Report({1, 3}), "");
  ASSERT_OK(run_->OnCommand(v1::CommandRequest::KIND_CHECKPOINT));
  EXPECT_EQ(Transcript(), "to 1: rescue 0/2; to 3: rescue 1/2");
  run_->OnStreamClosed(3);
  Wait(absl::Seconds(1));
  EXPECT_EQ(Rescued(1), "commit step-00000001-id-g1-2");
}

TEST_F(HealingTest, ACheckpointThatTheSurvivorsTurnOutUnableToWriteFails) {
  Train("parallel: {zero: 1}");
  Kill(2, 1);
  ASSERT_OK(run_->OnCommand(v1::CommandRequest::KIND_CHECKPOINT));
  Report({1});
  Wait(absl::Seconds(1));
  EXPECT_THAT(events_, HasSubstr("checkpoint_failed: no checkpoint: the workers that are left"));
  EXPECT_FALSE(run_->Status().checkpoint_under_way());
}

TEST_F(HealingTest, ARescueThatASuccessorCutsShortIsWrittenByTheNewRanks) {
  Train("");
  Kill(2, 1);
  Report({1});
  Wait(absl::Seconds(1));
  EXPECT_THAT(Arrive(3), HasSubstr("to 3: rank 1 heals"));
  EXPECT_THAT(All("ready {}"), HasSubstr("order, checkpoint"));
}

TEST_F(HealingTest, ASignalledSurvivorStaysForTheRescueUnlessThatFails) {
  Train("");
  Kill(2, 1);
  Report({1});
  EXPECT_EQ(Say(1, "leaving {}"), "to 1: rescue 0/1");
  EXPECT_EQ(Rescued(1, "error: 'disk full'"), "to 1: dismissal; to 1: exit 1");
}

TEST_F(HealingTest, ARunShrinksToItsWholeGroupAfterItsWaitAndGrowsBackByGroups) {
  Train("{parallel: {data: 4, zero: 1, zero_group: 2, min_data: 2}, faults: {shrink_after: 2s}}");
  Kill(1, 2);
  Report({2, 3, 4});
  Wait(absl::Milliseconds(1750), 2);
  EXPECT_EQ(run_->phase(), RunPhase::kWaitingForWorkers);
  Wait(absl::Milliseconds(250), 2);
  EXPECT_THAT(All("ready {}"), HasSubstr("to 3,4: order"));
  Transcript();
  EXPECT_EQ(All(Vote()), "store 2; to 3,4: apply 2, step 3 at scale 8");
  EXPECT_EQ(record_->steps().at(2).data(), 2);

  Arrive(5);
  EXPECT_EQ(All(Vote()), "store 3; to 3,4: apply 3");
  // The checkpoint that the shrink had cut short is still being written, and is not waited for.
  EXPECT_TRUE(run_->Status().checkpoint_under_way());
  EXPECT_EQ(All("ready {round: 2}"), "to 3,4: dismissal");
  EXPECT_THAT(Report({3, 4}), HasSubstr("to 5: rank 2 heals 0>2; to 2: rank 3 heals 1>3"));
  EXPECT_THAT(All("ready {}"), HasSubstr("order, checkpoint"));
  EXPECT_THAT(events_, HasSubstr("resize: grew from 2 to 4 replicas"));
  EXPECT_THAT(events_, Not(HasSubstr("after resize")));
}

TEST_F(HealingTest, AWaitToShrinkMayOutlastTheStepTimeout) {
  Train("{parallel: {min_data: 1}, faults: {shrink_after: 5s, step_timeout: 2s}}");
  Kill(2, 1);
  Report({1});
  Wait(absl::Seconds(5));
  EXPECT_EQ(run_->phase(), RunPhase::kLoading);
}

TEST_F(HealingTest, ASlowRescueOutlastsTheStepTimeoutAndThatOfTheLastStepCompletesTheRun) {
  Train("{steps: 1, faults: {step_timeout: 2s}}");
  Kill(2, 1);
  Report({1});
  Wait(absl::Seconds(5));
  EXPECT_EQ(Rescued(1), "commit step-00000001-id-g1-2; to 1: exit 0");
}

TEST_F(HealingTest, AfterAllHaveDiedTheFirstWorkersWaitForTheRest) {
  Train("{parallel: {min_data: 1}, faults: {shrink_after: 1s}}");
  run_->OnStreamClosed(1);
  run_->OnStreamClosed(2);
  Wait(absl::Seconds(30));
  Arrive(3);
  Wait(absl::Seconds(5), 3);
  EXPECT_THAT(Arrive(4), HasSubstr("to 4: rank 1 from step 0"));
}

// Step 1 has two replicas and the others one, so only the first replay is on another number.
TEST_F(HealingTest, AReplayOnFewerReplicasMayDifferByRoundingAlsoFromItsOwnCheckpoint) {
  Train("{parallel: {min_data: 1}, faults: {shrink_after: 0s}}");
  Kill(2, 1);
  Report({1});
  All("ready {}");
  for (int step = 2; step <= 4; ++step) All(Vote());
  const auto resume_with = [&](StreamId stream) {
    lockstep::Run::Setup setup = record_->Open();
    setup.new_workers = true;
    run_.emplace(setup, now_);
    Arrive(stream);
    Wait(absl::Seconds(10), stream);
    All("ready {}");
  };
  resume_with(3);
  EXPECT_THAT(All(absl::StrReplaceAll(Vote("loss_sum: 1e-6"), {{"tokens: 1", "tokens: 2"}})),
              HasSubstr("apply 1"));
  ASSERT_OK(run_->OnCommand(v1::CommandRequest::KIND_CHECKPOINT));
  All(Vote("loss_sum: 1e-6"));
  EXPECT_EQ(All("shard {number: 1 written {}}"), "commit step-00000002-id-g3");
  resume_with(4);
  EXPECT_THAT(All(Vote("loss_sum: 1e-6")), HasSubstr("apply 3"));
  EXPECT_THAT(All(Vote("loss_sum: 1")), HasSubstr("no update 4"));
}

TEST_F(HealingTest, AfterAFailedAuditNoDifferenceIsPutDownToRounding) {
  Train("{parallel: {data: 3, min_data: 2}, batch: {global: 3}, faults: {shrink_after: 0s}}");
  Kill(3, 1);
  Report({1});
  Report({2}, /*crc32c=*/8);
  Restart();
  Arrive(1);
  Arrive(2);
  Pass(absl::Seconds(11), {{1, "heartbeat {}"}, {2, "heartbeat {}"}});
  All("ready {}");
  Hear(1, absl::StrReplaceAll(Vote(), {{"tokens: 1", "tokens: 2"}}));
  EXPECT_THAT(Say(2, Vote("loss_sum: 1e-6")), HasSubstr("no update 1"));
}

TEST_F(HealingTest, AHostThatFailsTwiceInARowIsDoneWithoutForAWhile) {
  Train("{parallel: {min_data: 1}, faults: {shrink_after: 0s, heartbeat_timeout: 1s}}", "ab");
  Say(2, "failure {kind: KIND_OWN}");
  Arrive(3, "b");
  Report({1});
  Say(3, "failure {kind: KIND_OWN}");
  Arrive(4, "b");
  EXPECT_EQ(Report({1}), "to 1: rank 0 heals");
  All("ready {}");
  EXPECT_THAT(All(Vote()), HasSubstr("apply 2, step 3"));
  Pass(absl::Seconds(10), {{1, "heartbeat {}"}, {4, "heartbeat {}"}});
  EXPECT_EQ(All(Vote()), "store 3; to 1: apply 3");
}

TEST_F(HealingTest, EachSecondIsBookedOnceAndOutlastsTheCoordinator) {
  Train("");
  Wait(absl::Seconds(3));
  All(Vote("saving_seconds: 1"));
  Wait(absl::Seconds(2));  // This step is lost.
  Kill(2, 1);
  now_ += absl::Seconds(4);
  Restart();
  Arrive(1);
  Wait(absl::Seconds(10));
  Arrive(3);
  Report({1});
  Wait(absl::Seconds(5));
  All("ready {}");
  EXPECT_EQ(Seconds(v1::TIME_USE_TRAINING), 2);
  EXPECT_EQ(Seconds(v1::TIME_USE_SAVING), 1);
  EXPECT_EQ(Seconds(v1::TIME_USE_WAITING), 16);
  EXPECT_EQ(Seconds(v1::TIME_USE_LOADING), 5);
  EXPECT_EQ(Seconds(v1::TIME_USE_REDOING), 0);
}

}  // namespace
}  // namespace lockstep
