#include <numeric>

#include "absl/time/clock.h"
#include "kernels/cpu/device.h"
#include "tests/local_ranks.h"

namespace lockstep {
namespace {

using testing::Each;
using testing::ElementsAre;

class GlooGroupTest : public testing::Test {
 protected:
  void Connect(int ranks, absl::Duration timeout = absl::Minutes(1)) {
    LocalRendezvous rendezvous;
    groups_.assign(ranks, nullptr);
    streams_.resize(ranks);
    OnEveryRank(ranks, [&](int rank) {
      groups_[rank] = rendezvous.Connect("test", {rank, ranks}, timeout);
      streams_[rank] = cpu::NewDevice(1)->NewStream(Tensor()).value();
    });
  }

  static Tensor View(std::vector<float>& values) {
    return {values.data(), DType::kF32, 1, std::ssize(values)};
  }

  absl::Status AllReduce(int rank) {
    std::vector<float> values(100'000);
    groups_[rank]->AllReduce(*streams_[rank], View(values));
    return streams_[rank]->status();
  }

  std::vector<std::shared_ptr<Group>> groups_;
  std::vector<std::unique_ptr<Stream>> streams_;
};

TEST_F(GlooGroupTest, AllReduceSumsAnySize) {
  for (const int ranks : {2, 3}) {
    Connect(ranks);
    for (const int size : {1, 4097, 1'100'003}) {
      OnEveryRank(ranks, [&](int rank) {
        std::vector<float> values(size), want(size);
        std::iota(values.begin(), values.end(), rank);
        for (int i = 0; i < size; ++i) want[i] = ranks * i + (ranks == 2 ? 1 : 3);
        groups_[rank]->AllReduce(*streams_[rank], View(values));
        EXPECT_TRUE(values == want) << size;
      });
    }
  }
}

TEST_F(GlooGroupTest, SixteenBitSumsAreRoundedOnce) {
  Connect(3);
  OnEveryRank(3, [&](int rank) {
    _Float16 value = static_cast<_Float16>(rank == 0 ? 2048 : 1);  // In fp16, 2048 + 1 is 2048.
    groups_[rank]->AllReduce(*streams_[rank], {&value, DType::kF16, 1, 1});
    EXPECT_EQ(static_cast<float>(value), 2050);
  });
}

TEST_F(GlooGroupTest, ScattersGathersAndPassesAround) {
  Connect(3);
  OnEveryRank(3, [&](int rank) {
    std::vector<float> values = {1, 2, 3};
    groups_[rank]->ReduceScatter(*streams_[rank], View(values));
    EXPECT_EQ(values[rank], 3 * (rank + 1));
    groups_[rank]->AllGather(*streams_[rank], View(values));
    EXPECT_THAT(values, ElementsAre(3, 6, 9));

    std::vector<float> out(1'000'000, rank), in(out.size());
    const Group::Transfer send = {(rank + 1) % 3, View(out)}, receive = {(rank + 2) % 3, View(in)};
    groups_[rank]->SendReceive(*streams_[rank], {&send, 1}, {&receive, 1});
    EXPECT_THAT(in, Each(receive.peer));
  });
}

// Rank 1 joins only after rank 0's call has returned, so a call that blocked would never return.
TEST_F(GlooGroupTest, AnAllReduceOnASideStreamDoesNotBlockTheCaller) {
  Connect(2, absl::Hours(1));
  const std::unique_ptr<Device> device = cpu::NewDevice(1);
  ASSERT_OK_AND_ASSIGN(const auto side, device->NewSideStream());
  ASSERT_OK_AND_ASSIGN(const auto arrived, device->NewEvent());
  std::vector<float> first(100'000, 1), second(first.size(), 2), total(first.size(), 10);
  groups_[0]->AllReduce(*side, View(first));
  side->Run(op::Add{View(first), View(total)});
  side->Record(*arrived);
  groups_[1]->AllReduce(*streams_[1], View(second));
  streams_[0]->WaitFor(*arrived);
  EXPECT_THAT(total, Each(13));

  groups_[0]->AllReduce(*side, View(first));
  side->Run(op::Add{View(first), View(total)});
  side->Record(*arrived);
  groups_[0]->Abort();
  streams_[0]->WaitFor(*arrived);
  EXPECT_TRUE(absl::IsAborted(streams_[0]->status()));
  EXPECT_TRUE(absl::IsAborted(side->Wait(absl::Now() + absl::Hours(1))));
  EXPECT_THAT(total, Each(13));
}

// The group's timeout is an hour, so a wait that Abort() misses makes the test itself time out.
TEST_F(GlooGroupTest, AbortEndsAWaitForASilentPeer) {
  Connect(2, absl::Hours(1));
  const std::jthread aborter([&] {
    while (groups_[0]->progress() == 0) absl::SleepFor(absl::Milliseconds(5));
    groups_[0]->Abort();
  });
  EXPECT_TRUE(absl::IsAborted(AllReduce(0)));
  EXPECT_TRUE(absl::IsAborted(AllReduce(1)));
}

TEST_F(GlooGroupTest, APeerThatLeavesFailsTheOthers) {
  Connect(3, absl::Hours(1));
  OnEveryRank(3, [&](int rank) {
    if (rank == 1) return groups_[rank].reset();
    EXPECT_TRUE(absl::IsAborted(AllReduce(rank)));
  });
}

TEST_F(GlooGroupTest, EveryWaitHasADeadline) {
  Connect(2, absl::Seconds(1));
  EXPECT_THAT(AllReduce(0).message(), testing::HasSubstr("Timed out"));
}

}  // namespace
}  // namespace lockstep
