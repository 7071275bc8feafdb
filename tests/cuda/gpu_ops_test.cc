// Runs the op suite, and a communicator of one rank, on a real GPU. `./dev gpu-check` runs it.
// Without a GPU every test is skipped.
#include "absl/time/clock.h"
#include "base/error.h"
#include "kernels/errors.h"
#include "kernels/testing/op_fixture.h"
#include "tests/cuda/fast_path_suite.h"
#include "tests/local_ranks.h"
#include "worker/collectives/nccl_group.h"

namespace lockstep {
namespace {

std::unique_ptr<cuda::Gpu> OpenOrNull(DType precision) {
  absl::StatusOr<std::unique_ptr<cuda::Gpu>> gpu = cuda::OpenGpu(0, precision);
  // A missing GPU, or one that lacks the precision, skips the test. A broken one fails it.
  EXPECT_TRUE(gpu.ok() || IsNoGpu(gpu.status()) || ClassOf(gpu.status()) == ErrorClass::kJob)
      << gpu.status();
  return gpu.ok() ? *std::move(gpu) : nullptr;
}

Backend Gpu() {
  return {"gpu", [] { return OpenOrNull(std::get<DType>(OpTest::GetParam())); },
          /*large_shapes=*/true};
}

INSTANTIATE_TEST_SUITE_P(Hardware, OpTest,
                         testing::Combine(testing::Values(Gpu()), OpTest::Precisions()),
                         OpTest::Name);

INSTANTIATE_TEST_SUITE_P(Hardware, FastPathTest,
                         testing::Combine(testing::Values(Gpu()), FastPathTest::Precisions()),
                         OpTest::Name);

// All of NCCL that one GPU can show: connecting, queueing and aborting.
TEST(HardwareNccl, ALoneRankConnectsReducesAndAborts) {
  SetNcclDefaults();
  const std::unique_ptr<cuda::Gpu> gpu = OpenOrNull(DType::kF32);
  if (gpu == nullptr) GTEST_SKIP() << "no GPU";
  LocalRendezvous rendezvous;
  ASSERT_OK_AND_ASSIGN(const auto group,
                       Nccl::Start(*gpu, absl::Minutes(1))->Connect("alone", {}, rendezvous));
  ASSERT_OK_AND_ASSIGN(const Buffer buffer, gpu->Allocate(4096, Memory::kDevice));
  ASSERT_OK_AND_ASSIGN(const auto stream, gpu->NewStream(Tensor()));
  group->AllReduce(*stream, {buffer.get(), DType::kF32, 1, 1024});
  EXPECT_OK(stream->Wait(absl::Now() + absl::Minutes(1)));
  group->Abort();
  EXPECT_TRUE(absl::IsAborted(stream->Wait(absl::Now() + absl::Minutes(1))));
}

}  // namespace
}  // namespace lockstep
