#include "job/resized.h"

#include "base/testing.h"
#include "job/job_file.h"
#include "job/layout.h"

namespace lockstep {
namespace {

v1::ResolvedJob JobOf(const std::string& yaml) {
  v1::ResolvedJob job;
  Places places;
  *job.mutable_spec() = DefaultJobSpec();
  CHECK_OK(MergeYaml(yaml, "test", *job.mutable_spec(), places));
  return job;
}

TEST(Resized, TheMicroBatchesHoldTheLargestShareWithLessThanOneSampleOfPaddingEach) {
  const v1::ResolvedJob job = JobOf("{parallel: {data: 64}, batch: {global: 1024, micro: 16}}");
  for (int data = 1; data <= 64; ++data) {
    const v1::JobSpec spec = Resized(job, data).spec();
    const int padding = MicroBatchesOf(spec) * spec.batch().micro() - (1024 + data - 1) / data;
    EXPECT_LE(spec.batch().micro(), 16);
    EXPECT_GE(padding, 0);
    EXPECT_LT(padding, MicroBatchesOf(spec));
  }
}

TEST(Resized, ADrillStaysOnItsPipelineStageAndItsShard) {
  const v1::ResolvedJob job = JobOf(
      "{parallel: {data: 4, pipeline: 2, zero: 1, zero_group: 2}, batch: {micro: 1},"
      " inject: [{rank: 3}, {rank: 4}]}");
  const v1::JobSpec spec = Resized(job, 2).spec();
  EXPECT_EQ(spec.inject(0).rank(), 1);
  EXPECT_EQ(spec.inject(1).rank(), 2);
}

TEST(Layout, APartAndACopyNameExactlyOneRank) {
  const v1::ParallelSpec parallel =
      JobOf("parallel: {tensor: 2, data: 6, pipeline: 2, zero: 1, zero_group: 3}")
          .spec()
          .parallel();
  EXPECT_EQ(PartsOfState(parallel), 12);
  for (int rank = 0; rank < WorldSize(parallel); ++rank) {
    const Position position = Position::OfRank(rank, parallel);
    EXPECT_LT(position.part(), 12);
    EXPECT_EQ(RankOf(position.part(), position.copy.index, parallel), rank);
  }
}

}  // namespace
}  // namespace lockstep
