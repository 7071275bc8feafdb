// Runs many seeded schedules of faults, and checks how each ends. The cluster and its workers check
// each step as it is taken.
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

std::string Job(int ranks, std::string_view policy) {
  return absl::StrCat(
      "{steps: ", kSteps, ", precision: fp16, parallel: {data: ", ranks,
      "}, checkpoint: {every_steps: 4, every: 3s, keep: 2},",
      " data: {validation: v}, validation: {every_steps: 5},",
      " loss_scale: {initial: 128, growth_interval: 2, policy: ", policy, "},",
      " faults: {heartbeat_timeout: 2s, grace_period: 2s, step_timeout: 2m, max_restarts: 1000}}");
}

std::string Rows(const World& world) {
  std::string rows;
  for (auto [step, row] : world.record.steps()) {
    row.clear_seconds();
    rows += row.SerializeAsString();
  }
  return rows;
}

// Every shard of the final checkpoint must hold exactly what the record's updates add up to.
void CheckEnding(World& world, int ranks) {
  const Run::Setup& stored = world.record.stored();
  ASSERT_EQ(stored.state.finish().outcome(), v1::OUTCOME_DONE) << stored.state.finish().message();
  ASSERT_EQ(world.record.steps().size(), kSteps);
  EXPECT_EQ(stored.state.totals().steps(), kSteps);
  Weights expected;
  for (const auto& [step, row] : world.record.steps()) {
    EXPECT_EQ(row.has_validation_loss(), step % 5 == 0 || step == kSteps);
    if (row.decision().apply()) expected.Apply(row.decision());
  }
  const v1::Checkpoint& last = *stored.checkpoints.checkpoints().rbegin();
  ASSERT_EQ(last.step(), kSteps);
  for (int rank = 0; rank < ranks; ++rank)
    EXPECT_EQ(world.shards["/checkpoints/" + last.name()][rank], expected);
}

TEST(Simulation, EveryScheduleEndsAsAnUndisturbedRunDoes) {
  std::map<std::string, std::string> undisturbed;
  std::map<std::string, int64_t> seen;
  for (int seed = 0; seed < kSchedules && !HasFailure(); ++seed) {
    SCOPED_TRACE(absl::StrCat("seed ", seed));
    const int ranks = 1 + seed % 4;
    const std::string job = Job(ranks, seed % 3 == 0 ? "megatron" : "dynamic");
    if (!undisturbed.contains(job)) {
      World calm(seed, job);
      ASSERT_TRUE(Cluster(calm, ranks).RunToTheEnd());
      undisturbed[job] = Rows(calm);
    }
    World world(seed, job);
    world.faults_left = 1 + seed % 23;
    world.flaky_devices = seed % 7 == 0;
    world.bad_host = true;
    world.lost_mount = ranks > 1;
    ASSERT_TRUE(Cluster(world, ranks + seed % 5 / 3).RunToTheEnd());
    CheckEnding(world, ranks);
    EXPECT_TRUE(world.flaky_devices || Rows(world) == undisturbed[job]);

    const v1::Totals& totals = world.record.stored().state.totals();
    for (const auto& [kind, count] : totals.events())
      seen[NameOf(static_cast<v1::Event::Kind>(kind))] += count;
    for (const auto& [cause, count] : totals.recoveries())
      seen[NameOf(static_cast<v1::Cause>(cause))] += count;
    seen["bad_host"] += world.bad_host ? 0 : 1;
    seen["lost_mount"] += ranks > 1 && !world.lost_mount ? 1 : 0;
    seen["stale_view"] += world.stale_views;
    seen["skip"] += totals.steps() - totals.applied();
  }
  EXPECT_EQ(seen["checkpoint_damaged"], 0);
  for (const char* what :
       {"skip", "bad_host", "caught_up", "mismatch", "checkpoint_failed", "worker_lost",
        "worker_hung", "worker_failed", "drain", "coordinator_restart", "lost_mount", "partition",
        "host_cut_off", "stale_view"}) {
    EXPECT_GE(seen[what], kSchedules / 200) << "too few schedules had " << what;
  }
}

}  // namespace
}  // namespace lockstep::simulation
