// Runs many seeded schedules of faults, and checks how each ends. The cluster and its workers check
// each step as it is taken.
#include <cmath>

#include "base/testing.h"
#include "coordinator/core/names.h"
#include "tests/simulation/cluster.h"

namespace lockstep::simulation {
namespace {

#ifdef __SANITIZE_ADDRESS__
constexpr int kSchedules = 300;
#else
constexpr int kSchedules = 10'000;
#endif
constexpr int kSteps = 12;

constexpr const char* kLayouts[] = {"{data: 1}",
                                    "{data: 2}",
                                    "{data: 3}",
                                    "{data: 4, min_data: 2}",
                                    "{tensor: 2, data: 2}",
                                    "{data: 3, zero: 1}",
                                    "{data: 4, zero: 3, zero_group: 2}",
                                    "{data: 3, min_data: 1}",
                                    "{pipeline: 2, data: 2, min_data: 1}",
                                    "{data: 4, zero: 2, zero_group: 2, min_data: 2}",
                                    "{tensor: 2, data: 3, min_data: 2}"};

std::string Job(std::string_view layout, std::string_view policy, int max_restarts) {
  return absl::StrCat(
      "{steps: ", kSteps, ", precision: fp16, parallel: ", layout,
      ", checkpoint: {every_steps: 4, every: 3s, keep: 2},",
      " data: {validation: v}, validation: {every_steps: 5},",
      " loss_scale: {initial: 128, growth_interval: 2, policy: ", policy, "},",
      " faults: {heartbeat_timeout: 2s, grace_period: 2s, step_timeout: 2m, max_restarts: ",
      max_restarts, ", shrink_after: 1s}}");
}

// Leaves out the time, and what the number of replicas changes.
std::string Rows(const World& world) {
  std::string rows;
  for (auto [step, row] : world.record.steps()) {
    row.clear_seconds();
    row.clear_data();
    row.clear_trend();
    row.set_loss(std::floor(row.loss()));
    if (row.has_validation_loss()) row.set_validation_loss(std::floor(row.validation_loss()));
    for (v1::Origin& origin : *row.mutable_origins()) origin.clear_rank();
    rows += row.SerializeAsString();
  }
  return rows;
}

// Every shard of the final checkpoint must hold exactly what the record's updates add up to.
void CheckEnding(World& world) {
  const Run::Setup& stored = world.record.stored();
  ASSERT_EQ(stored.state.finish().outcome(), v1::OUTCOME_DONE) << stored.state.finish().message();
  ASSERT_EQ(world.record.steps().size(), kSteps);
  EXPECT_EQ(stored.state.totals().steps(), kSteps);
  Weights expected;
  for (const auto& [step, row] : world.record.steps()) {
    EXPECT_EQ(row.has_validation_loss(), step % 5 == 0 || step == kSteps);
    EXPECT_EQ(row.has_update_norm(), row.decision().apply()) << "step " << step;
    if (row.decision().apply()) expected.Apply(row.decision());
  }
  const v1::Checkpoint& last = *stored.checkpoints.checkpoints().rbegin();
  ASSERT_EQ(last.step(), kSteps);
  for (expected.part = 0; expected.part < PartsOfState(stored.job.spec().parallel());
       ++expected.part)
    EXPECT_EQ(world.ReadCheckpoint("/checkpoints/" + last.name(), expected.part), expected);
  EXPECT_TRUE(world.flaky_devices ||
              !stored.state.totals().events().contains(v1::Event::KIND_MISMATCH))
      << "a recorded step was superseded";
}

TEST(Simulation, EveryScheduleEndsAsAnUndisturbedRunDoes) {
  std::map<std::string, std::string> undisturbed;
  std::map<std::string, int64_t> seen;
  for (int seed = 0; seed < kSchedules && !HasFailure(); ++seed) {
    SCOPED_TRACE(absl::StrCat("seed ", seed));
    const bool gives_up = seed % 13 < 2;
    const std::string job = Job(kLayouts[seed % std::size(kLayouts)],
                                seed % 3 == 0 ? "megatron" : "dynamic", gives_up ? 0 : 1000);
    World world(seed, job);
    const int ranks = WorldSize(world.record.stored().job.spec().parallel());
    if (!undisturbed.contains(job)) {
      World calm(seed, job);
      ASSERT_TRUE(Cluster(calm, ranks).RunToTheEnd());
      undisturbed[job] = Rows(calm);
    }
    world.only_kills = seed % 4 == 0;
    world.faults_left = 1 + seed % 23;
    world.flaky_devices = seed % 7 < 2;
    world.bad_host = true;
    const bool may_lose_mount = ranks > 1 && !gives_up;
    world.lost_mount = may_lose_mount;
    ASSERT_TRUE(Cluster(world, ranks + seed % 5 / 3).RunToTheEnd());
    CheckEnding(world);
    EXPECT_TRUE(world.flaky_devices || Rows(world) == undisturbed[job]);

    const v1::Totals& totals = world.record.stored().state.totals();
    for (const auto& [kind, count] : totals.events())
      seen[NameOf(static_cast<v1::Event::Kind>(kind))] += count;
    for (const auto& [cause, count] : totals.recoveries())
      seen[NameOf(static_cast<v1::Cause>(cause))] += count;
    seen["bad_host"] += world.bad_host ? 0 : 1;
    seen["lost_mount"] += may_lose_mount && !world.lost_mount ? 1 : 0;
    seen["rounded_replay"] += world.record.stored().state.rounded_step() > 0 ? 1 : 0;
    for (const auto& [what, count] : world.seen) seen[what] += count;
    seen["skip"] += totals.steps() - totals.applied();
  }
  EXPECT_EQ(seen["checkpoint_damaged"] + seen["audit_failed"], 0);
  for (const char* what : {"skip",
                           "bad_host",
                           "caught_up",
                           "mismatch",
                           "checkpoint_failed",
                           "worker_lost",
                           "worker_hung",
                           "worker_failed",
                           "drain",
                           "coordinator_restart",
                           "lost_mount",
                           "partition",
                           "host_cut_off",
                           "stale_view",
                           "healed",
                           "heal_failed",
                           "killed_while_healing",
                           "update_finished_alone",
                           "rescue",
                           "gave_up",
                           "saved_before_giving_up",
                           "shrank",
                           "grew_back",
                           "rounded_replay",
                           "coordinator_killed_in_heal",
                           "coordinator_killed_in_resize"}) {
    RecordProperty(what, seen[what]);
    EXPECT_GE(seen[what], kSchedules / 200) << "too few schedules had " << what;
  }
}

TEST(Simulation, PodsKeepTheirGroupsWholeAndOutlastOneWithoutTheData) {
  constexpr const char* kGroupedLayouts[] = {
      "{tensor: 2, data: 2}", "{data: 4, zero: 3, zero_group: 2}",
      "{tensor: 2, data: 3, min_data: 2}", "{tensor: 2, data: 2, zero: 1}",
      "{pipeline: 2, data: 2, zero: 1}"};
  std::map<std::string, int64_t> seen;
  for (int seed = 0; seed < kSchedules / 4 && !HasFailure(); ++seed) {
    SCOPED_TRACE(absl::StrCat("seed ", seed));
    World world(seed, Job(kGroupedLayouts[seed % std::size(kGroupedLayouts)], "dynamic", 1000));
    const v1::ParallelSpec& parallel = world.record.stored().job.spec().parallel();
    world.pod_size = parallel.tensor() * ZeroGroupSize(parallel) * (seed % 7 < 2 ? 2 : 1);
    world.pull_ticks = seed % 3 == 0 ? 200 : 0;
    world.only_kills = seed % 2 == 0;
    world.faults_left = 1 + seed % 23;
    const int spare_pods = seed % 11 < 8 ? 1 : 0;
    const int pods = (WorldSize(parallel) + world.pod_size - 1) / world.pod_size + spare_pods;
    ASSERT_TRUE(Cluster(world, pods * world.pod_size).RunToTheEnd());
    CheckEnding(world);
    for (const auto& [what, count] : world.seen) seen[what] += count;
  }
  for (const char* what : {"pod_without_data", "split_after_waiting", "healed"}) {
    RecordProperty(what, seen[what]);
    EXPECT_GE(seen[what], kSchedules / 400) << "too few schedules had " << what;
  }
}

}  // namespace
}  // namespace lockstep::simulation
