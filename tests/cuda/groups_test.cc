// The NCCL group and the staged group on the doubles, with a process for each of two ranks.
#include <sys/wait.h>
#include <unistd.h>

#include <thread>

#include "absl/time/clock.h"
#include "base/signals.h"
#include "base/testing.h"
#include "storage/file.h"
#include "worker/collectives/gloo_group.h"
#include "worker/collectives/nccl_group.h"
#include "worker/collectives/staged_group.h"

namespace lockstep {
namespace {

using testing::HasSubstr;

class FolderRendezvous final : public Rendezvous {
 public:
  bool GenerationIsOver() override { return std::filesystem::exists(folder_.path() / "over"); }

  void Publish(const std::string& key, const std::string& value) override {
    CHECK_OK(CreateFolders((folder_.path() / key).parent_path()));
    CHECK_OK(WriteFileAtomically(folder_.path() / key, value));
  }
  absl::StatusOr<std::string> Await(const std::string& key) override {
    while (!std::filesystem::exists(folder_.path() / key)) absl::SleepFor(absl::Milliseconds(1));
    return ReadFile(folder_.path() / key, 1 << 16);
  }

 private:
  ScratchFolder folder_;
};

struct Rank {
  Rank(int index, bool staged, absl::Duration timeout, Rendezvous& rendezvous)
      : index(index), rendezvous(rendezvous), gpu(cuda::OpenGpu(index, DType::kF32).value()) {
    const Axis axis = {index, 2};
    if (!staged) nccl = Nccl::Start(*gpu, timeout);
    group = staged ? StageThroughHost(
                         ConnectGlooGroup({"test", axis, "127.0.0.1", timeout}, rendezvous).value(),
                         *gpu)
                         .value()
                   : nccl->Connect("test", axis, rendezvous).value();
    stream = gpu->NewStream(Tensor()).value();
  }

  Tensor Put(const std::vector<float>& values) {
    const Tensor host = New(std::ssize(values), Memory::kHost),
                 device = New(std::ssize(values), Memory::kDevice);
    std::ranges::copy(values, static_cast<float*>(host.data()));
    stream->Run(op::Copy{host, device});
    return device;
  }

  std::vector<float> Get(const Tensor& device) {
    const Tensor host = New(device.size(), Memory::kHost);
    stream->Run(op::Copy{device, host});
    EXPECT_OK(Wait(absl::Hours(1)));
    return {static_cast<float*>(host.data()), static_cast<float*>(host.data()) + host.size()};
  }

  Tensor New(int64_t size, Memory memory) {
    return {buffers.emplace_back(gpu->Allocate(4 * size, memory).value()).get(), DType::kF32, 1,
            size};
  }
  absl::Status Wait(absl::Duration timeout) const { return stream->Wait(absl::Now() + timeout); }

  int index;
  Rendezvous& rendezvous;
  std::unique_ptr<cuda::Gpu> gpu;
  std::shared_ptr<Nccl> nccl;
  std::unique_ptr<Group> group;
  std::vector<Buffer> buffers;
  std::unique_ptr<Stream> stream;
};

// Runs each body in a new process, and expects both to pass and to tear down without hanging. The
// deadlines that are not under test are an hour, so a wait that is not ended times the test out.
void RunRanks(const std::function<void(Rank&)>& first, const std::function<void(Rank&)>& second,
              bool staged = false, absl::Duration timeout = absl::Hours(1)) {
  SetNcclDefaults();
  IgnoreWriteSignals();
  FolderRendezvous rendezvous;
  std::vector<pid_t> children;
  std::fflush(nullptr);
  for (const int index : {0, 1}) {
    children.push_back(fork());
    if (children.back() != 0) continue;
    {
      Rank rank(index, staged, timeout, rendezvous);
      (index == 0 ? first : second)(rank);
    }
    std::fflush(nullptr);
    _exit(testing::Test::HasFailure() ? 1 : 0);
  }
  for (const pid_t child : children) {
    int status = -1;
    waitpid(child, &status, 0);
    EXPECT_EQ(status, 0);
  }
}

void StaySilent(Rank&) {}

TEST(GpuGroups, EveryOperationMovesTheRightValues) {
  const auto body = [](Rank& rank) {
    constexpr int kHalf = 2'100'003;  // The whole is more than the staging buffer holds.
    const auto ramp = [](int start, int slope) {
      std::vector<float> values(2 * kHalf);
      for (int i = 0; i < 2 * kHalf; ++i) values[i] = start + slope * (i % 1001);
      return values;
    };
    const Tensor tensor = rank.Put(ramp(rank.index, 1));
    const Group::Transfer send = {1 - rank.index, tensor},
                          receive = {1 - rank.index, rank.New(tensor.size(), Memory::kDevice)};
    rank.group->SendReceive(*rank.stream, {&send, 1}, {&receive, 1});
    EXPECT_TRUE(rank.Get(receive.tensor) == ramp(1 - rank.index, 1));
    rank.group->AllReduce(*rank.stream, tensor);
    rank.group->ReduceScatter(*rank.stream, tensor);
    rank.group->AllGather(*rank.stream, tensor);
    EXPECT_TRUE(rank.Get(tensor) == ramp(2, 4));
  };
  for (const bool staged : {false, true}) RunRanks(body, body, staged);
}

TEST(GpuGroups, ASilentPeerEndsTheWaitAtItsDeadline) {
  RunRanks(
      [](Rank& rank) {
        rank.group->AllReduce(*rank.stream, rank.Put({1}));
        EXPECT_TRUE(absl::IsDeadlineExceeded(rank.Wait(absl::Milliseconds(200))));
      },
      StaySilent);
}

// The abort happens on GPU 1. A new thread starts on GPU 0, and the doubles end the process if it
// makes a context there.
TEST(GpuGroups, AbortFromAnotherThreadEndsTheWaitAndTouchesNoOtherGpu) {
  RunRanks(StaySilent, [](Rank& rank) {
    rank.group->AllReduce(*rank.stream, rank.Put({1}));
    const std::jthread aborter([&] {
      absl::SleepFor(absl::Milliseconds(50));
      rank.group->Abort();
    });
    EXPECT_TRUE(absl::IsAborted(rank.Wait(absl::Hours(1))));
  });
}

TEST(GpuGroups, TheEndOfTheGenerationEndsAWaitToConnect) {
  RunRanks(
      [](Rank& rank) {
        EXPECT_TRUE(
            absl::IsAborted(rank.nccl->Connect("second", {0, 2}, rank.rendezvous).status()));
      },
      [](Rank& rank) {
        EXPECT_OK(rank.rendezvous.Await("second/nccl-id").status());
        rank.rendezvous.Publish("over", "");
      });
}

TEST(GpuGroups, AnAbortGetsPastALaunchThatIsStuckBehindAnotherCommunicator) {
  const auto connect = [](Rank& rank) {
    return rank.nccl->Connect("second", {rank.index, 2}, rank.rendezvous).value();
  };
  RunRanks([&](Rank& rank) { connect(rank); },
           [&](Rank& rank) {
             const std::unique_ptr<Group> second = connect(rank);
             const Tensor tensor = rank.Put({1});
             second->AllReduce(*rank.stream, tensor);
             setenv("DOUBLE_FAULT", "stuck_launch", 1);
             const std::jthread aborter([&] {
               absl::SleepFor(absl::Milliseconds(200));
               second->Abort();
             });
             rank.group->AllReduce(*rank.stream, tensor);
             EXPECT_TRUE(absl::IsAborted(rank.stream->status()));
           });
}

// Both ranks have queued three collectives. Rank 1's GPU hangs between the first and the second.
TEST(GpuGroups, ProgressIsWhereTheGpuIsAndNotWhatIsQueued) {
  const auto body = [](Rank& rank) {
    setenv("DOUBLE_FAULT", "hang", 1);
    const Tensor tensor = rank.Put({1});
    for (int i = 0; i < 3; ++i) {
      rank.group->AllReduce(*rank.stream, tensor);
      rank.stream->Run(op::Fill{tensor, 1});
    }
    EXPECT_FALSE(rank.Wait(absl::Seconds(2)).ok());
    EXPECT_EQ(rank.group->progress(), rank.index == 1 ? 1 : 2);
    EXPECT_EQ(rank.group->tracker()->inside(), rank.index == 0);
    // The hung rank keeps its sockets open for a while, and then leaves, since it cannot tear down.
    rank.rendezvous.Publish(absl::StrCat("done-", rank.index), "");
    EXPECT_OK(rank.rendezvous.Await("done-0").status());
    std::fflush(nullptr);
    _exit(testing::Test::HasFailure() ? 1 : 0);
  };
  for (const bool staged : {false, true})
    RunRanks(body, body, staged, /*timeout=*/absl::Seconds(1));
}

TEST(GpuGroups, AWaitForAPeerCountsAsBlocked) {
  static constexpr absl::Duration kLate = absl::Milliseconds(400);
  RunRanks(
      [](Rank& rank) {
        rank.group->AllReduce(*rank.stream, rank.Put({1}));
        const std::jthread herald([&] {
          while (rank.group->progress() == 0) absl::SleepFor(absl::Milliseconds(1));
          rank.rendezvous.Publish("waiting", "");
        });
        EXPECT_OK(rank.Wait(absl::Hours(1)));
        EXPECT_GE(rank.stream->blocked(), kLate);
      },
      [](Rank& rank) {
        EXPECT_OK(rank.rendezvous.Await("waiting").status());
        absl::SleepFor(kLate);
        rank.group->AllReduce(*rank.stream, rank.Put({1}));
        EXPECT_OK(rank.Wait(absl::Hours(1)));
      });
}

TEST(GpuGroups, AnNcclErrorEndsTheWait) {
  RunRanks(StaySilent, [](Rank& rank) {
    setenv("DOUBLE_FAULT", "nccl", 1);
    rank.group->AllReduce(*rank.stream, rank.Put({1}));
    EXPECT_THAT(rank.Wait(absl::Hours(1)).message(), HasSubstr("NCCL: remote process exited"));
  });
}

TEST(GpuGroups, AStickyErrorEndsTheWaitForGood) {
  RunRanks(StaySilent, [](Rank& rank) {
    setenv("DOUBLE_FAULT", "sticky", 1);
    const Tensor tensor = rank.Put({1});
    rank.stream->Run(op::Fill{tensor, 2});
    rank.group->AllReduce(*rank.stream, tensor);
    EXPECT_THAT(rank.Wait(absl::Hours(1)).message(), HasSubstr("CUDA error 700"));
    EXPECT_FALSE(rank.Wait(absl::Hours(1)).ok());
  });
}

TEST(GpuGroups, RanksThatDisagreeOnAnOperationGetAnError) {
  const auto body = [](Rank& rank) {
    rank.group->AllReduce(*rank.stream, rank.Put(std::vector<float>(1 + rank.index)));
    EXPECT_THAT(rank.Wait(absl::Hours(1)).message(), HasSubstr("invalid usage"));
  };
  RunRanks(body, body);
}

TEST(RuntimeDoubleDeathTest, TheHostMayNotTouchDeviceMemory) {
  const Buffer buffer = cuda::OpenGpu(0, DType::kF32).value()->Allocate(4, Memory::kDevice).value();
  EXPECT_DEATH(*static_cast<volatile char*>(buffer.get()) = 1, "");
}

}  // namespace
}  // namespace lockstep
