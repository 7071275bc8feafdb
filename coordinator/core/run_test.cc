// Steps, recoveries and drains, as transcripts.
#include "coordinator/core/run_fixture.h"

namespace lockstep {
namespace {

using testing::HasSubstr;
using testing::Not;

// Sets each field to a value other than its default, and gives each list and map one entry.
void SetEveryField(google::protobuf::Message& message) {
  using Field = google::protobuf::FieldDescriptor;
  const google::protobuf::Reflection& reflection = *message.GetReflection();
  for (int i = 0; i < message.GetDescriptor()->field_count(); ++i) {
    const Field* field = message.GetDescriptor()->field(i);
    if (field->cpp_type() == Field::CPPTYPE_MESSAGE) {
      SetEveryField(field->is_repeated() ? *reflection.AddMessage(&message, field)
                                         : *reflection.MutableMessage(&message, field));
    } else {
      const char* value = field->cpp_type() == Field::CPPTYPE_STRING ? "'x'" : "1";
      CHECK(google::protobuf::TextFormat::ParseFieldValueFromString(value, field, &message));
    }
  }
}

TEST_F(RunTest, StoresEachDecisionBeforeSendingItAndIsDoneOnlyAfterTheCommit) {
  Create("steps: 2");
  EXPECT_EQ(Join(1), "to 1: dismissal");
  EXPECT_EQ(Join(2), "to 2: dismissal; to 1: rank 0 from step 0; to 2: rank 1 from step 0");
  EXPECT_EQ(Say(1, "lookup {key: 'k'}"), "");
  EXPECT_EQ(Say(2, "publish {key: 'k' value: 'v'}"), "to 1: entry v");
  EXPECT_EQ(Say(2, "lookup {key: 'k'}"), "to 2: entry v");
  EXPECT_EQ(Say(1, "ready {}"), "");
  EXPECT_EQ(Say(2, "ready {}"), "to 1,2: order, step 1 at scale 8");
  EXPECT_EQ(Say(1, Vote(overflow_)), "");
  EXPECT_EQ(Say(2, Vote()), "store 1; to 1,2: skip 1, step 2 at scale 4");
  EXPECT_EQ(Both(Vote()), "store 2; to 1,2: apply 2, checkpoint");
  EXPECT_EQ(Say(1, "shard {number: 1 written {}}"), "");
  EXPECT_EQ(Say(2, "shard {number: 1 written {}}"), "commit step-00000002-id-g1; to 1,2: exit 0");
}

TEST_F(RunTest, SendsNothingWhenTheRecordCannotBeWritten) {
  Start();
  Say(1, Vote());
  Hear(2, Vote());
  disk_ = PassingError("disk full");
  EXPECT_EQ(Execute(), disk_);
  EXPECT_THAT(lines_, testing::IsEmpty());
}

TEST_F(RunTest, DeletesACheckpointOnlyOnceTheRecordNoLongerListsIt) {
  Start("checkpoint: {every_steps: 1, keep: 1}");
  for (const int number : {1, 2}) {
    Both(Vote());
    Both(absl::StrCat("shard {written {} number: ", number, "}"));
  }
  EXPECT_THAT(dropped_, testing::ElementsAre("step-00000001-id-g1"));
}

TEST_F(RunTest, WritesNothingWhileNothingChangesEvenAfterANanLoss) {
  Start();
  Both(Vote("nonfinite_loss: true"));
  Hear(1, "heartbeat {}");
  Hear(1, Vote());
  EXPECT_TRUE(run_->Advance().writes.empty());
}

TEST_F(RunTest, PassesThroughEachPhaseAndANewCoordinatorRestoresIt) {
  const auto expect_phase = [&](RunPhase phase) {
    EXPECT_EQ(run_->phase(), phase);
    EXPECT_EQ(lockstep::Run(record_->Open(), now_).phase(), phase);
  };
  Create("steps: 1");
  Join(1);
  expect_phase(RunPhase::kWaitingForWorkers);
  Join(2);
  expect_phase(RunPhase::kLoading);
  Both("ready {}");
  expect_phase(RunPhase::kStepping);
  Say(2, "failure {kind: KIND_OWN}");
  expect_phase(RunPhase::kWaitingForWorkers);
  Join(3);
  expect_phase(RunPhase::kLoading);
  Both("ready {}");
  Both(Vote());
  expect_phase(RunPhase::kIdle);
  Both("shard {number: 1 written {}}");
  expect_phase(RunPhase::kEnded);
}

// A field that no part restores and saves would be lost at the first write after a restart.
TEST_F(RunTest, ANewCoordinatorKeepsEveryFieldOfTheStoredState) {
  Create("");
  lockstep::Run::Setup setup = record_->Open();
  SetEveryField(setup.state);
  setup.state.clear_external();  // That is ExternalRun's.
  EXPECT_EQ(lockstep::Run(setup, now_).Advance().writes.state.value().DebugString(),
            setup.state.DebugString());
}

TEST_F(RunTest, AValidationUpdatesNoWeightAndAddsItsLossToTheRow) {
  Start("{data: {validation: v}, validation: {every_steps: 1}}");
  EXPECT_EQ(Both(Vote()), "store 1; to 1,2: apply 1, step 1 at scale 0");
  EXPECT_EQ(Both(Vote("loss_sum: 3")), "to 1,2: no update 1, step 2 at scale 8");
  EXPECT_EQ(record_->steps().at(1).validation_loss(), 3);
  EXPECT_THAT(events_, Not(HasSubstr("mismatch")));
}

TEST_F(RunTest, ARepeatedVoteCountsOnceAndGetsTheSameAnswerFromAnyCoordinator) {
  Start();
  const std::string vote = Vote();
  EXPECT_EQ(Say(1, vote), "");
  EXPECT_EQ(Say(1, vote), "");
  EXPECT_EQ(Say(2, vote), "store 1; to 1,2: apply 1, step 2 at scale 8");
  Restart();
  EXPECT_EQ(Join(2), "");
  EXPECT_EQ(Say(2, vote), "to 2: apply 1, step 2 at scale 8");
  Join(1);
  EXPECT_THAT(events_,
              HasSubstr("after coordinator_restart: every worker is back, with 0 steps to redo"));
}

TEST_F(RunTest, CatchUpPassesOverSkipsAndRepeatsEachUpdateAtItsOwnScale) {
  Start();
  for (const std::string& vote : {overflow_, std::string(), overflow_, std::string(), overflow_})
    Both(Vote(vote));
  EXPECT_EQ(Replace(), "to 1,3: order, step 2 at scale 4");
  EXPECT_THAT(events_, HasSubstr("with 2 steps to redo. The loss scale stays at 1"));
  EXPECT_EQ(Both(Vote()), "to 1,3: apply 2, step 4 at scale 2");
  EXPECT_EQ(Both(Vote()), "to 1,3: apply 4, step 6 at scale 1");
  EXPECT_THAT(events_, HasSubstr("caught up with step 5"));
}

TEST_F(RunTest, AVoteThatDiffersSupersedesStepsButNotTheScaler) {
  Start();
  for (const std::string& vote : {std::string(), std::string(), overflow_}) Both(Vote(vote));
  Replace();
  Both(Vote());
  EXPECT_EQ(Both(Vote("loss_sum: 1")), "to 1,3: no update 2, step 2 at scale 4");
  EXPECT_EQ(record_->steps().size(), 1);
  EXPECT_EQ(Both(Vote()), "store 2; to 1,3: apply 2, step 3 at scale 4");
  EXPECT_EQ(stored().totals().steps(), 3);
  EXPECT_EQ(stored().totals().applied(), 2);
}

TEST_F(RunTest, ADrainSavesTheNextStepAndLetsOnlyTheSignalledGo) {
  Start();
  EXPECT_EQ(Say(2, "leaving {}"), "");
  EXPECT_EQ(Both(Vote()), "store 1; to 1,2: apply 1, checkpoint");
  EXPECT_EQ(Both("shard {number: 1 written {}}"),
            "commit step-00000001-id-g1; to 2: exit 1; to 1,2: dismissal");
  EXPECT_THAT(Join(3), HasSubstr("to 1: rank 0 from step 1; to 3: rank 1 from step 1"));
}

TEST_F(RunTest, ADeathDuringADrainLetsTheLeaverGoAtOnce) {
  Start();
  Say(1, "leaving {}");
  run_->OnStreamClosed(2);
  EXPECT_THAT(Say(1, "failure {kind: KIND_PEER_LOST}"), HasSubstr("to 1: exit 1"));
}

TEST_F(RunTest, AMalformedVoteIsRefusedAndChangesNothing) {
  Start();
  Say(1, Vote());
  const std::string before = stored().DebugString();
  for (const char* vote :
       {"step: 2 loss_scale: 8", "step: 1 loss_scale: 4", "step: 1 loss_scale: 8 squared_norm: -1",
        "step: 1 loss_scale: 8 tokens: -1", "step: 1 loss_scale: 8 norm_shares: nan"}) {
    EXPECT_EQ(Say(2, absl::StrCat("vote {round: 1 ", vote, "}")), "to 2: refusal");
  }
  EXPECT_EQ(stored().DebugString(), before);
  EXPECT_THAT(Say(2, Vote()), HasSubstr("apply 1"));
}

TEST_F(RunTest, AWorkerWhoseReleaseWouldMisreadTheJobIsRefused) {
  Create("optimizer: {schedule: wsd, decay_steps: 2}");
  Join(1);  // As a worker of the first release, it names no version.
  Say(2, "join {host: 'a' incarnation: 2 job_version: 2}");
  EXPECT_EQ(run_->phase(), RunPhase::kWaitingForWorkers);
  Say(3, "join {host: 'a' incarnation: 3 job_version: 2}");
  EXPECT_EQ(run_->phase(), RunPhase::kLoading);
}

TEST_F(RunTest, APauseSavesAndOutlastsRestartsAndDeadlines) {
  Start("faults: {step_timeout: 2s}");
  ASSERT_OK(run_->OnCommand(v1::CommandRequest::KIND_PAUSE));
  EXPECT_EQ(Both(Vote()), "store 1; to 1,2: apply 1, checkpoint");
  EXPECT_EQ(run_->Status().state(), v1::STATE_SAVING);
  Both("shard {number: 1 written {}}");
  Restart();
  Join(1);
  Join(2);
  EXPECT_EQ(Both("ready {round: 1}"), "");
  Pass(absl::Seconds(5), {{1, "heartbeat {}"}, {2, "heartbeat {}"}});
  EXPECT_EQ(run_->Status().state(), v1::STATE_PAUSED);
  ASSERT_OK(run_->OnCommand(v1::CommandRequest::KIND_RESUME));
  EXPECT_EQ(Transcript(), "to 1,2: order, step 2 at scale 8");
}

TEST_F(RunTest, StrangersStandbysAndOldGenerationsChangeNothing) {
  Start();
  Replace();
  Say(3, Vote());
  EXPECT_EQ(Say(7, Vote()), "hang up on 7");
  Join(4);
  EXPECT_EQ(Say(4, Vote()), "to 4: refusal");
  EXPECT_EQ(Say(1, "generation: 1 " + Vote()), "to 1: refusal");
  EXPECT_EQ(Say(5, "join {run_id: 'another'}"), "to 5: exit 1");
  EXPECT_THAT(Say(1, Vote()), HasSubstr("store 1"));
}

TEST_F(RunTest, HaltsAsDivergedAndNamesTheOrigin) {
  Start("loss_scale: {policy: static, halt_after: 1}");
  EXPECT_EQ(Both(Vote("nonfinite_loss: true")),
            "to 1,2: no update 1, step 1 at scale 8");  // A probe.
  Say(1, Vote());
  EXPECT_EQ(Say(2, Vote("nonfinite_loss: true " + overflow_)), "store 1; to 1,2: exit 3");
  EXPECT_THAT(events_, HasSubstr("nonfinite_loss, first seen on rank 1 in w. Try precision bf16"));
  Restart();
  EXPECT_EQ(Join(1), "to 1: exit 3");
}

TEST_F(RunTest, NamesTheDeadWorkerRatherThanThePeerThatNoticed) {
  Start("faults: {max_restarts: 0}");
  Say(1, "failure {kind: KIND_PEER_LOST}");
  run_->OnStreamClosed(2);
  EXPECT_THAT(Transcript(), HasSubstr("exit 1"));
  EXPECT_THAT(events_, HasSubstr("(faults.max_restarts): worker rank 1 (pid 2 on a) is gone"));
}

TEST_F(RunTest, NamesAndFencesASilentWorker) {
  Start();
  Pass(absl::Seconds(10), {{2, "heartbeat {}"}});
  EXPECT_THAT(events_, Not(HasSubstr("loss")));
  Pass(absl::Seconds(1), {{2, "heartbeat {}"}});
  EXPECT_THAT(events_, HasSubstr("rank 0 (pid 1 on a) has been silent for 10s"));
  Restart();
  EXPECT_EQ(Join(1), "to 1: exit 1");
}

TEST_F(RunTest, ItsOwnStallCountsAgainstNoWorker) {
  Start();
  run_->Tick(now_ + absl::Hours(1));
  EXPECT_EQ(Transcript(), "");
}

TEST_F(RunTest, AStepThatNeverEndsNamesTheRankFurthestBehind) {
  Start("faults: {step_timeout: 5s}");
  Pass(absl::Seconds(6), {{1, "heartbeat {step: 1 phase: PHASE_COMPUTING collectives: 8}"},
                          {2, "heartbeat {step: 1 phase: PHASE_COMPUTING collectives: 7}"}});
  EXPECT_THAT(events_, HasSubstr("worker rank 1 (pid 2 on a) is furthest behind"));
}

// Stages of a pipeline take part in different numbers of collectives.
TEST_F(RunTest, ARankThatWaitsInACollectiveIsNotTheOneThatHangs) {
  Start("faults: {step_timeout: 5s}");
  Pass(absl::Seconds(6),
       {{1, "heartbeat {step: 1 phase: PHASE_COMPUTING collectives: 2 in_collective: true}"},
        {2, "heartbeat {step: 1 phase: PHASE_COMPUTING collectives: 7}"}});
  EXPECT_THAT(events_, HasSubstr("worker rank 1 (pid 2 on a) is furthest behind"));
}

TEST_F(RunTest, AHostFaultCostsThatWorkerAndASecondInARowEndsTheRun) {
  Start();
  const auto fail = [&](StreamId stream) {
    Say(1, "failure {kind: KIND_PEER_LOST}");
    Say(stream, "failure {kind: KIND_HOST message: 'no shm'}");
    Pass(absl::Seconds(13), {{1, "heartbeat {}"}, {stream, "heartbeat {}"}});
  };
  fail(2);
  EXPECT_THAT(events_, HasSubstr("worker rank 1 (pid 2 on a) failed: no shm"));
  Join(3);
  Both("ready {}");
  Both(Vote());
  fail(3);
  EXPECT_FALSE(stored().has_finish());
  Join(4);
  fail(4);
  EXPECT_EQ(stored().finish().outcome(), v1::OUTCOME_FAILED);
  EXPECT_THAT(events_, HasSubstr("a new worker did not help: worker rank 1 (pid 4 on a): no shm"));
}

TEST_F(RunTest, FaultsOfTwoHostsCostTwoWorkersAndAThirdEndsTheRun) {
  Create("");
  Join(1);
  for (const StreamId stream : {2, 3, 4}) {
    EXPECT_FALSE(stored().has_finish());
    Say(stream, absl::StrCat("join {host: 'b", stream, "' incarnation: ", stream, "}"));
    Say(stream, "failure {kind: KIND_HOST}");
    Pass(absl::Seconds(13), {{1, "heartbeat {}"}, {stream, "heartbeat {}"}});
  }
  EXPECT_EQ(stored().finish().outcome(), v1::OUTCOME_BAD_INPUT);
}

TEST_F(RunTest, OnlyAStepBindsTheRunToItsGpusChoices) {
  Create("");
  Join(1);
  Join(2);
  Both("ready {gpu_choices {micro: 4}}");
  EXPECT_EQ(stored().gpu_choices().micro(), 0);
  Restart();
  Join(1);
  Join(2);
  Both(Vote());
  EXPECT_EQ(stored().gpu_choices().micro(), 4);
}

TEST_F(RunTest, AHostIsNotBlamedWhenItsPeerHasFallenSilent) {
  Start();
  Say(2, "failure {kind: KIND_HOST message: 'reset'}");
  Pass(absl::Seconds(13), {{2, "heartbeat {}"}});
  EXPECT_THAT(events_, HasSubstr("rank 0 (pid 1 on a) has been silent"));
  EXPECT_THAT(events_, Not(HasSubstr("reset")));
}

TEST_F(RunTest, AFailedCheckpointKillsNoOneAndTheLastIsTriedAgain) {
  Start("{steps: 2, checkpoint: {every_steps: 1}}");
  Both(Vote());
  EXPECT_EQ(Both("shard {number: 1 error: 'disk full'}"), "");
  Both(Vote());
  Both("ready {round: 2}");
  EXPECT_EQ(Both("shard {number: 2 error: 'disk full'}"), "");
  EXPECT_THAT(events_, HasSubstr("step 2 failed: rank 0: disk full. It will be tried again."));
  Pass(absl::Seconds(2), {{1, "heartbeat {}"}});
  EXPECT_EQ(Both("shard {number: 3 written {}}"), "commit step-00000002-id-g1-3; to 1,2: exit 0");
}

TEST_F(RunTest, TakesTheCheckpointBeforeADamagedOneAndNeverTheInitialWeights) {
  Start("checkpoint: {every_steps: 1}");
  for (const int number : {1, 2}) {
    Both(Vote());
    Both(absl::StrCat("shard {written {} number: ", number, "}"));
  }
  Replace();
  const std::string damage = "failure {kind: KIND_DAMAGED_CHECKPOINT message: 'cut'}";
  EXPECT_THAT(Say(3, damage), HasSubstr("to 1: rank 0 from step 1"));
  EXPECT_THAT(Say(3, damage), HasSubstr("exit 2"));
  EXPECT_THAT(events_, HasSubstr("every checkpoint is damaged"));
}

}  // namespace
}  // namespace lockstep
