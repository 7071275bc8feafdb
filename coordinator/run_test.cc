// Scenarios as transcripts: what a worker says, and what the coordinator then does.
#include "coordinator/run.h"

#include "absl/functional/overload.h"
#include "absl/strings/str_join.h"
#include "base/testing.h"
#include "google/protobuf/text_format.h"
#include "job/job_file.h"

namespace lockstep {
namespace {

using testing::HasSubstr;

std::string Describe(const v1::CoordinatorMessage& message) {
  if (message.has_assignment()) return absl::StrCat("rank ", message.assignment().rank());
  if (message.has_entry()) return "entry " + message.entry().value();
  if (message.has_start()) return absl::StrCat("start at scale ", message.start().loss_scale());
  if (message.has_finish()) return absl::StrCat("exit ", message.finish().outcome());
  if (message.has_heartbeat()) return "heartbeat";
  const v1::Decision& decision = message.decision();
  return absl::StrCat(
      decision.apply() ? "apply " : "skip ", decision.step(),
      decision.has_checkpoint() ? ", checkpoint" : "",
      decision.has_next() ? absl::StrCat(", next at scale ", decision.next().loss_scale()) : "");
}

// Two workers, on streams 1 and 2.
class RunTest : public testing::Test {
 protected:
  void Create(const std::string& yaml) {
    v1::ResolvedJob job;
    *job.mutable_spec() = DefaultJobSpec();
    Places places;
    for (const std::string& text :
         {std::string("{steps: 2, precision: fp16, parallel: {data: 2}, loss_scale: {initial: 8}}"),
          yaml}) {
      CHECK_OK(MergeYaml(text, "test", *job.mutable_spec(), places));
    }
    run_.emplace(lockstep::Run::Setup{job, "id", "/checkpoints"}, now_);
  }

  void Start(const std::string& yaml = "") {
    Create(yaml);
    for (const char* message : {"join {host: 'a'}", "ready {}"}) {
      Say(1, message);
      Say(2, message);
    }
  }

  std::string Say(StreamId stream, const std::string& text) {
    v1::WorkerMessage message;
    message.set_generation(1);
    CHECK(google::protobuf::TextFormat::MergeFromString(text, &message));
    run_->OnMessage(stream, message);
    return Effects();
  }

  std::string Vote(StreamId stream, int step, int scale, const std::string& more = "") {
    return Say(stream, absl::StrCat("vote {step: ", step, " loss_scale: ", scale, " tokens: 1 ",
                                    more, "}"));
  }

  // Lets time pass, with a message from each of `talkers` at every tick.
  void Pass(absl::Duration time, const std::map<StreamId, std::string>& talkers) {
    for (const absl::Time end = now_ + time; now_ < end;) {
      run_->Tick(now_ += lockstep::Run::kLongestTick);
      for (const auto& [stream, text] : talkers) Say(stream, text);
    }
  }

  std::string Effects() {
    std::vector<std::string> lines;
    for (const Effect& one : run_->TakeEffects()) {
      lines.push_back(std::visit(
          absl::Overload{[](const effect::Send& e) {
                           return absl::StrCat("to ", absl::StrJoin(e.to, ","), ": ",
                                               Describe(e.message));
                         },
                         [](const effect::StoreStep& e) {
                           return absl::StrCat("store ", e.step.decision().step());
                         },
                         [](const effect::CommitCheckpoint& e) { return "commit " + e.folder; },
                         [](const effect::DiscardCheckpoint& e) { return "discard " + e.folder; },
                         [](const effect::Announce& e) { return "say " + e.message; },
                         [](const effect::StoreOutcome&) { return std::string("store outcome"); }},
          one));
    }
    return absl::StrJoin(lines, "; ");
  }

  std::string Ending() const { return run_->finish() ? run_->finish()->message() : "not ended"; }

  absl::Time now_ = absl::UnixEpoch();
  std::optional<lockstep::Run> run_;
};

TEST_F(RunTest, StoresEachDecisionBeforeSendingItAndIsDoneOnlyAfterTheCommit) {
  Create("");
  EXPECT_EQ(Say(1, "join {host: 'b'}"), "");
  EXPECT_EQ(Say(2, "join {host: 'a'}"), "to 2: rank 0; to 1: rank 1");
  EXPECT_EQ(Say(1, "lookup {key: 'k'}"), "");
  EXPECT_EQ(Say(2, "publish {key: 'k' value: 'v'}"), "to 1: entry v");
  EXPECT_EQ(Say(2, "lookup {key: 'k'}"), "to 2: entry v");
  EXPECT_EQ(Say(1, "ready {device: 'cpu'}"), "");
  EXPECT_EQ(Say(2, "ready {device: 'cpu'}"),
            "say 2 workers ready on cpu; to 2,1: start at scale 8");
  EXPECT_EQ(Vote(1, 1, 8, "nonfinite_before_reduction: 'w'"), "");
  EXPECT_EQ(Vote(2, 1, 8), "store 1; to 2,1: skip 1, next at scale 4");
  EXPECT_EQ(Vote(1, 2, 4), "");
  EXPECT_EQ(Vote(2, 2, 4), "store 2; to 2,1: apply 2, checkpoint");
  EXPECT_EQ(Say(1, "shard_written {step: 2}"), "");
  EXPECT_EQ(Say(2, "shard_written {step: 2}"), "commit /checkpoints/step-00000002-id-g1");
  run_->OnCheckpointCommitted(2, absl::OkStatus());
  EXPECT_EQ(Effects(), "store outcome; to 1,2: exit 0");
}

TEST_F(RunTest, ARepeatedVoteCountsOnceAndGetsTheSameAnswer) {
  Start();
  EXPECT_EQ(Vote(1, 1, 8), "");
  EXPECT_EQ(Vote(1, 1, 8), "");
  EXPECT_EQ(Vote(2, 1, 8), "store 1; to 1,2: apply 1, next at scale 8");
  EXPECT_EQ(Vote(2, 1, 8, "nonfinite_loss: true"), "to 2: apply 1, next at scale 8");
}

TEST_F(RunTest, AMalformedVoteIsNeverAVerdict) {
  for (const char* vote : {"step: 2 loss_scale: 8", "step: 1 loss_scale: 4",
                           "step: 1 loss_scale: 8 squared_norm: -1"}) {
    Start();
    Vote(1, 1, 8);
    Say(2, absl::StrCat("vote {", vote, "}"));
    EXPECT_EQ(run_->last_step().decision().step(), 0);
    EXPECT_THAT(Ending(), HasSubstr("rank 1 (pid 0 on a) sent a malformed vote"));
  }
}

TEST_F(RunTest, StrangersAndSparesChangeNothing) {
  Start();
  EXPECT_EQ(Vote(3, 1, 8), "to 3: exit 1");
  EXPECT_EQ(Say(4, "join {}"), "");
  EXPECT_EQ(Vote(4, 1, 8), "to 4: exit 1");
  run_->OnStreamClosed(4);
  EXPECT_EQ(Ending(), "not ended");
}

TEST_F(RunTest, HaltsAsDivergedAndNamesTheOrigin) {
  Start("{steps: 9, loss_scale: {policy: static, halt_after: 1}}");
  Vote(1, 1, 8);
  EXPECT_EQ(Vote(2, 1, 8, "nonfinite_loss: true nonfinite_before_reduction: 'w'"),
            "store 1; to 1,2: skip 1; store outcome; to 1,2: exit 3");
  EXPECT_THAT(Ending(), HasSubstr("nonfinite_loss, first seen on rank 1 in w. Try precision bf16"));
}

TEST_F(RunTest, NamesTheDeadWorkerRatherThanThePeerThatNoticed) {
  Start();
  Say(1, "failure {message: 'lost a peer' peer_lost: true}");
  run_->OnStreamClosed(2);
  EXPECT_THAT(Ending(), HasSubstr("rank 1 (pid 0 on a) is gone"));
}

TEST_F(RunTest, NamesASilentWorker) {
  Start();
  Pass(absl::Seconds(10), {{2, "heartbeat {}"}});
  EXPECT_EQ(Ending(), "not ended");
  Pass(absl::Seconds(1), {{2, "heartbeat {}"}});
  EXPECT_THAT(Ending(), HasSubstr("rank 0 (pid 0 on a) has been silent for 10s"));
}

TEST_F(RunTest, ItsOwnStallCountsAgainstNoWorker) {
  Start();
  run_->Tick(now_ + absl::Hours(1));
  EXPECT_EQ(Ending(), "not ended");
}

TEST_F(RunTest, AStepThatNeverEndsNamesTheRankFurthestBehind) {
  Start("faults: {step_timeout: 5s}");
  Pass(absl::Seconds(6), {{1, "heartbeat {step: 1 phase: PHASE_COMPUTING collectives: 8}"},
                          {2, "heartbeat {step: 1 phase: PHASE_COMPUTING collectives: 7}"}});
  EXPECT_THAT(Ending(), HasSubstr("Furthest behind is worker rank 1"));
}

TEST_F(RunTest, AFailedCheckpointEndsTheRunOnlyIfItWasTheLast) {
  Start("checkpoint: {every_steps: 1}");
  for (const int step : {1, 2}) {
    EXPECT_EQ(Ending(), "not ended");
    Vote(1, step, 8);
    Vote(2, step, 8);
    Say(1, absl::StrCat("shard_written {error: 'disk full' step: ", step, "}"));
    EXPECT_THAT(Say(2, absl::StrCat("shard_written {step: ", step, "}")), HasSubstr("discard"));
  }
  EXPECT_EQ(Ending(), "the checkpoint of step 2 failed: rank 0: disk full");
}

}  // namespace
}  // namespace lockstep
