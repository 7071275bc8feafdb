#include "coordinator/core/trials.h"

#include <functional>

#include "absl/strings/str_cat.h"
#include "base/testing.h"
#include "job/layout.h"

namespace lockstep {
namespace {

// Changes the result that a rank has in the trial of that number.
using Fault = std::function<void(int trial, int rank, v1::LocalResult& result)>;

// Runs the trials that Weigh() asks for, and returns their rotations and the finding.
std::string Try(int tensor, int data, const Fault& fault) {
  v1::ParallelSpec layout;
  layout.set_tensor(tensor);
  layout.set_pipeline(1);
  layout.set_data(data);
  google::protobuf::RepeatedPtrField<v1::Trial> trials;
  std::string story;
  Weighing weighing = {Weighing::kComputeAgain};
  for (; weighing.kind == Weighing::kComputeAgain; weighing = Weigh(trials, layout)) {
    absl::StrAppend(&story, weighing.rotation);
    v1::Trial& trial = *trials.Add();
    trial.set_rotation(weighing.rotation);
    for (int rank = 0; rank < tensor * data; ++rank) {
      v1::Trial::Opinion& opinion = *trial.add_opinions();
      opinion.set_worker(100 + rank);
      v1::LocalResult& result = *opinion.mutable_result();
      result.set_arithmetic(1);
      result.set_sums(1000 * RotatedRank(rank, weighing.rotation, layout));
      result.set_bits(1);
      result.set_squared_norm(1);
      fault(trials.size() - 1, rank, result);
    }
  }
  constexpr const char* kNames[] = {" sound", "", " faulty", " split", " spread"};
  story += kNames[weighing.kind];
  for (const Suspect& suspect : weighing.suspects) absl::StrAppend(&story, " ", suspect.rank);
  return story;
}

Fault Once(int in_trial, int on_rank) {
  return [=](int trial, int rank, v1::LocalResult& result) {
    if (trial == in_trial && rank == on_rank) result.set_bits(2);
  };
}

Fault Always(int first_rank, int last_rank, bool repeatably = true) {
  return [=](int trial, int rank, v1::LocalResult& result) {
    if (first_rank <= rank && rank <= last_rank)
      result.set_sums(result.sums() + 1 + (repeatably ? 0 : trial));
  };
}

TEST(Trials, SoundDevicesAreClearedByOneRotationAndOneRepeat) {
  EXPECT_EQ(Try(1, 1, Once(-1, 0)), "00 sound");
  EXPECT_EQ(Try(2, 4, Once(-1, 0)), "010 sound");
}

TEST(Trials, OneWrongBitInAnyTrialIsAGlitchAndTheLastTrialIsARightOneAtHome) {
  EXPECT_EQ(Try(1, 1, Once(0, 0)), "000 sound 0");
  EXPECT_EQ(Try(1, 1, Once(1, 0)), "000 sound 0");
  EXPECT_EQ(Try(1, 2, Once(0, 1)), "010 sound 1");
  EXPECT_EQ(Try(1, 2, Once(1, 1)), "01010 sound 1");
  EXPECT_EQ(Try(1, 2, Once(2, 1)), "0100 sound 1");
  EXPECT_EQ(Try(2, 3, Once(1, 5)), "01020 sound 5");
}

TEST(Trials, AFaultThatRepeatsTakesThreeReplicas) {
  EXPECT_EQ(Try(1, 3, Always(2, 2)), "0102 faulty 2");
  EXPECT_EQ(Try(1, 2, Always(1, 1)), "0101 split 0 1");
  EXPECT_EQ(Try(1, 1, Always(0, 0)), "00 sound");
}

TEST(Trials, AWorkerThatKeepsDisagreeingWithItselfIsFaultyAmongAnyNumber) {
  EXPECT_EQ(Try(1, 1, Always(0, 0, /*repeatably=*/false)), "000 faulty 0");
  EXPECT_EQ(Try(1, 2, Always(1, 1, /*repeatably=*/false)), "0101 faulty 1");
}

TEST(Trials, NoRankIsPickedOutOfPeersThatShareAWrongResult) {
  EXPECT_EQ(Try(2, 3, Always(2, 3)), "0102 spread 2 3");
}

TEST(Trials, AnotherKindOfDeviceMayRoundButNoMore) {
  const auto off_by = [](double factor) {
    return [=](int, int rank, v1::LocalResult& result) {
      if (rank != 1) return;
      result.set_arithmetic(2);
      result.set_sums(result.sums() + 1);
      result.set_squared_norm(factor);
    };
  };
  EXPECT_EQ(Try(1, 3, off_by(1.001)), "010 sound");
  EXPECT_EQ(Try(1, 3, off_by(2)), "0102 faulty 1");
}

}  // namespace
}  // namespace lockstep
