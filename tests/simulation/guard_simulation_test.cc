// Runs that meet every kind of trouble that the guard knows, and an operator, while processes die.
#include "base/testing.h"
#include "coordinator/core/names.h"
#include "google/protobuf/text_format.h"
#include "tests/simulation/cluster.h"

namespace lockstep::simulation {
namespace {

#ifdef __SANITIZE_ADDRESS__
constexpr int kSchedules = 100;
#else
constexpr int kSchedules = 2000;
#endif
constexpr int kSteps = 28;
constexpr int kFaultyStep = 10;

constexpr const char* kLayouts[] = {"{data: 1}",
                                    "{data: 2}",
                                    "{data: 4}",
                                    "{tensor: 2, data: 2}",
                                    "{data: 3, zero: 1}",
                                    "{pipeline: 2, data: 3}",
                                    "{data: 4, zero: 3, zero_group: 2}"};

std::string Job(std::string_view layout) {
  return absl::StrCat(
      "{model: {from: m}, data: {train: [s, t], weights: [1, 1], validation: [v, w]},",
      " batch: {global: 12}, steps: ", kSteps, ", precision: fp16, parallel: ", layout,
      ", checkpoint: {every_steps: 4, keep: 1, keep_best: 1}, validation: {every_steps: 9},",
      " optimizer: {schedule: constant},",
      " loss_scale: {initial: 128, growth_interval: 3, on_overflow: retry},",
      " guard: {action: protect, window: 8, sigma: 20, patience: 3, replay_every_steps: 5},",
      " inject: [{step: 6, value: glitch}, {step: ", kFaultyStep, ", value: faulty},",
      " {step: 12, value: kick}],",
      " faults: {heartbeat_timeout: 2s, grace_period: 2s, step_timeout: 2m, max_restarts: 1000}}");
}

// Neither command depends for its outcome on the moment at which it comes.
void RunGuarded(World& world) {
  world.guarded = true;
  const auto send = [&](int64_t step, const std::string& request) {
    CHECK(google::protobuf::TextFormat::ParseFromString(request, &world.interventions[step]));
  };
  send(3, "kind: KIND_SET assignments: 'checkpoint.keep=2'");
  send(17,
       "kind: KIND_ROLLBACK step: 15 skip: 1 assignments: ['optimizer.lr=1e-4', "
       "'loss_scale.current=512', 'data.weights=[3, 1]']");
  const int ranks = WorldSize(world.record.stored().job.spec().parallel());
  ASSERT_TRUE(Cluster(world, ranks + 1).RunToTheEnd());
  const v1::Finish& finish = world.record.stored().state.finish();
  ASSERT_EQ(finish.outcome(), v1::OUTCOME_DONE) << finish.message();
}

// A faulty worker that is killed early leaves too little evidence, or none.
std::string Rows(const World& world) {
  std::string rows;
  for (auto [step, row] : world.record.steps()) {
    row.clear_seconds();
    if (step == kFaultyStep) {
      row.clear_suspicious();
      row.clear_diagnosis();
    }
    std::string text;
    CHECK(google::protobuf::TextFormat::PrintToString(row, &text));
    rows += text;
  }
  return rows;
}

// Returns each step's batch, followed by its diagnosis, and by "!" if it was skipped.
std::string Outline(const World& world) {
  std::string outline;
  for (const auto& [step, row] : world.record.steps()) {
    absl::StrAppend(&outline, row.batch(),
                    row.diagnosis() == v1::DIAGNOSIS_NONE ? "" : ":" + NameOf(row.diagnosis()),
                    row.decision().apply() ? " " : "! ");
  }
  return outline;
}

TEST(GuardSimulation, EveryScheduleReachesTheVerdictsOfAnUndisturbedRun) {
  std::map<std::string, std::string> undisturbed;
  std::map<std::string, int64_t> seen;
  for (int seed = 0; seed < kSchedules && !HasFailure(); ++seed) {
    SCOPED_TRACE(absl::StrCat("seed ", seed));
    const std::string job = Job(kLayouts[seed % std::size(kLayouts)]);
    if (!undisturbed.contains(job)) {
      World calm(seed, job);
      RunGuarded(calm);
      EXPECT_EQ(Outline(calm),
                "1 2 3 4 5 6:glitch 7:data! 8:data! 9 10:faulty_device 11 14 15 16 17 19 20 21 22 "
                "23 24 25:data! 26:data! 27:data! 28:data 29 30 31 ");
      undisturbed[job] = Rows(calm);
    }
    World world(seed, job);
    world.only_kills = seed % 2 == 0;
    world.faults_left = 1 + seed % 37;
    RunGuarded(world);
    // A faulty worker that was a standby while its step passed is found at a later one. If that is
    // in a replay, the steps from there on are decided anew, with the newest loss scale.
    if (world.seen.contains("faulty_worker_returned")) {
      ++seen["schedules_not_compared"];
    } else {
      EXPECT_EQ(Rows(world), undisturbed[job]);
    }

    const Run::Setup& stored = world.record.stored();
    Weights expected;
    for (const auto& [step, row] : world.record.steps()) {
      if (row.decision().apply()) expected.Apply(row.decision());
    }
    const v1::Checkpoint& last = *stored.checkpoints.checkpoints().rbegin();
    EXPECT_EQ(world.ReadCheckpoint("/checkpoints/" + last.name(), /*part=*/0), expected);
    EXPECT_EQ(CountOf(v1::Event::KIND_ROLLBACK, stored.state.totals()), 2);
    EXPECT_EQ(stored.job.spec().checkpoint().keep(), 2);
    ASSERT_EQ(stored.job.blend_size(), 2);
    EXPECT_EQ(stored.job.blend(1).first_batch(), world.record.steps().at(15).batch() + 1);
    EXPECT_EQ(world.record.steps().at(kSteps).validation_sources(1).loss(), kLossOfSecondSource);
    for (const auto& [what, count] : world.seen) seen[what] += count;
  }
  RecordProperty("schedules_not_compared", seen["schedules_not_compared"]);
  EXPECT_LE(seen["schedules_not_compared"], kSchedules / 50);
  for (const char* what : {"undecided", "worker_killed_in_diagnosis", "worker_killed_in_rollback",
                           "coordinator_killed_in_diagnosis", "coordinator_killed_in_set",
                           "coordinator_killed_in_rollback"}) {
    RecordProperty(what, seen[what]);
    EXPECT_GE(seen[what], kSchedules / 200) << "too few schedules had " << what;
  }
}

}  // namespace
}  // namespace lockstep::simulation
