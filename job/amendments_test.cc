#include "job/amendments.h"

#include <random>
#include <set>

#include "base/testing.h"
#include "job/batch_order.h"
#include "job/job_spec.h"
#include "job/yaml_reader.h"

namespace lockstep {
namespace {

v1::ResolvedJob FromFile(const std::string& yaml) {
  v1::ResolvedJob job;
  *job.mutable_spec() = DefaultJobSpec();
  Places places;
  for (const std::string& text :
       {std::string("{model: {from: m}, data: {train: t}, steps: 9}"), yaml})
    CHECK_OK(MergeYaml(text, "job.yaml", *job.mutable_spec(), places));
  return job;
}

v1::ResolvedJob Set(v1::ResolvedJob job, const std::vector<std::string>& assignments) {
  CHECK_OK(Amend(ParseAmendments(job, assignments).value(), job).status());
  return job;
}

TEST(Amendments, EveryKindOfValueOutlastsAReadingOfTheSameFile) {
  const std::string file = "checkpoint: {every: 5m}";
  const v1::ResolvedJob before =
      Set(FromFile(file),
          {"optimizer={lr: 0.1234567890123456789, betas: [0.5, 0.25], schedule: constant}",
           "checkpoint.every=null", "data.skip=[[1, 2], [7, 7]]", "Guard.Action=OFF", "steps=20"});
  EXPECT_EQ(before.amendments_size(), 7);
  v1::ResolvedJob now = FromFile(file);
  ASSERT_OK(CarryAdditions(before, now));
  EXPECT_EQ(now.SerializeAsString(), before.SerializeAsString());
}

TEST(Amendments, TheFileWinsOnceItsOwnValueChanges) {
  const v1::ResolvedJob before =
      Set(Set(FromFile(""), {"steps=20", "optimizer.lr=1"}), {"steps=30"});
  v1::ResolvedJob now = FromFile("optimizer: {lr: 2}");
  ASSERT_OK(CarryAdditions(before, now));
  EXPECT_EQ(now.spec().optimizer().lr(), 2);
  EXPECT_EQ(now.spec().steps(), 30);
  EXPECT_EQ(now.amendments_size(), 1);
}

TEST(Amendments, AFileThatClashesWithOneIsRefusedWithBoth) {
  v1::ResolvedJob now = FromFile("optimizer: {min_lr: 1e-4}");
  EXPECT_THAT(CarryAdditions(Set(FromFile(""), {"optimizer.lr=1e-5"}), now),
              IsBadInput("in mid-run: optimizer.lr=1e-05"));
}

TEST(BatchAfter, CountsTheBatchesThatNoRangeHas) {
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed)
  for (int round = 0; round < 2000; ++round) {
    BatchRanges ranges[2];
    std::set<int64_t> covered;
    for (uint32_t left = random() % 6; left > 0; --left) {
      v1::BatchRange& range = *ranges[random() % 2].Add();
      range.set_first(1 + random() % 30);
      range.set_last(range.first() + random() % 6);
      for (int64_t batch = range.first(); batch <= range.last(); ++batch) covered.insert(batch);
    }
    const int64_t from = random() % 20, count = 1 + random() % 10;
    int64_t want = from;
    for (int64_t found = 0; found < count;) found += covered.contains(++want) ? 0 : 1;
    ASSERT_EQ(BatchAfter(from, count, ranges[0], ranges[1]), want) << "round " << round;
  }
}

}  // namespace
}  // namespace lockstep
