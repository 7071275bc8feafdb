// The order of work on the CPU's streams. Tasks share plain variables on purpose: ThreadSanitizer
// then reports any order that a stream promises and does not keep.
#include "kernels/cpu/streams.h"

#include <future>
#include <numeric>
#include <thread>
#include <vector>

#include "absl/time/clock.h"
#include "base/error.h"
#include "base/testing.h"
#include "kernels/errors.h"

namespace lockstep::cpu {
namespace {

absl::Time InAnHour() { return absl::Now() + absl::Hours(1); }

absl::Status DoNothing(const Op&) { return absl::OkStatus(); }

TEST(ThreadStream, RunsWorkInOrderOnAnotherThread) {
  std::vector<int> order, want(200);
  std::iota(want.begin(), want.end(), 0);
  std::thread::id runner = std::this_thread::get_id();
  const auto side = NewThreadStream([&](const Op&) {
    runner = std::this_thread::get_id();
    return absl::OkStatus();
  });
  for (const int task : want) side->RunOnHost([&order, task](Stream&) { order.push_back(task); });
  side->Run(op::Copy{});
  ASSERT_OK(side->Wait(InAnHour()));
  EXPECT_EQ(order, want);
  EXPECT_NE(runner, std::this_thread::get_id());
}

// The three streams pass a counter round, as a step passes gradients to a reduction and back.
TEST(StreamEvents, HoldAStreamBackUntilTheMarkedWorkIsDone) {
  int counter = 0;
  const auto event = NewStreamEvent();
  const auto compute = NewDirectStream(DoNothing), first = NewThreadStream(DoNothing),
             second = NewThreadStream(DoNothing);
  int turn = 0;
  for (int round = 0; round < 200; ++round) {
    for (Stream* stream : {first.get(), second.get(), compute.get()}) {
      stream->WaitFor(*event);
      stream->RunOnHost([&counter, turn](Stream&) { EXPECT_EQ(counter++, turn); });
      stream->Record(*event);
      ++turn;
    }
  }
  EXPECT_EQ(counter, turn);
}

TEST(ThreadStream, AFailureDropsLaterOpsAndReachesTheStreamsThatWaitForIt) {
  int ops = 0;
  const auto compute = NewDirectStream(DoNothing);
  const auto side = NewThreadStream([&](const Op&) {
    ++ops;
    return HostError("the copy failed");
  });
  const auto event = NewStreamEvent();
  side->Run(op::Copy{});
  side->Run(op::Copy{});
  side->Record(*event);
  compute->WaitFor(*event);
  EXPECT_EQ(compute->status().message(), "the copy failed");
  EXPECT_EQ(ClassOf(side->Wait(InAnHour())), ErrorClass::kHost);
  EXPECT_EQ(ops, 1);
}

TEST(ThreadStream, AWaitEndsAtItsDeadlineWithAPassingError) {
  std::promise<void> release;
  const auto side = NewThreadStream(DoNothing);
  side->RunOnHost([released = release.get_future().share()](Stream&) { released.wait(); });
  const absl::Status status = side->Wait(absl::Now());
  release.set_value();
  EXPECT_TRUE(IsStreamTimeout(status)) << status;
  EXPECT_EQ(ClassOf(status), ErrorClass::kPassing);
}

TEST(ThreadStream, DestructionWaitsForTheWorkInProgress) {
  std::promise<void> begun;
  bool ended = false;
  auto side = NewThreadStream(DoNothing);
  side->RunOnHost([&](Stream&) {
    begun.set_value();
    ended = true;
  });
  begun.get_future().wait();
  side.reset();
  EXPECT_TRUE(ended);
}

}  // namespace
}  // namespace lockstep::cpu
