// The real cuDNN builds the plans that a worker would run, for cards that are only described to it.
// Nothing is executed, so this shows what it supports and the workspace that it wants.
#include <dlfcn.h>

#include "absl/strings/str_format.h"
#include "base/testing.h"
#include "kernels/cuda/fused_attention.h"

namespace lockstep::cuda {
namespace {

struct DescribedCard {
  const char* name;
  int architecture, multiprocessors, shared_memory_bytes, l2_mib;

  std::string Properties() const {
    return absl::StrFormat(
        R"({"deviceName": "%s", "deviceVer": %d, "multiProcessorCount": %d, "l2CacheSize": %d,
            "maxSharedMemoryPerBlockOptin": %d, "maxSharedMemoryPerBlock": 49152,
            "reservedSharedMemoryPerBlock": 1024, "totalGlobalMem": 85000000000, "warpSize": 32,
            "regsPerBlock": 65536, "maxRegistersPerSM": 65536, "maxCtasPerSM": 32,
            "maxThreadsPerBlock": 1024, "maxThreadsPerSM": 2048, "maxBlockSize": [1024, 1024, 64],
            "maxGridSize": [2147483647, 65535, 65535], "smClockRateKHz": 1980000,
            "memClockRateKHz": 2619000, "driverVer": 13000, "cudaDeviceId": 0, "pciDeviceId": 0,
            "isTccDriver": 0, "supportCoopLaunch": 1})",
        name, 10 * architecture, multiprocessors, l2_mib << 20, shared_memory_bytes);
  }
};

Workload Attending(int64_t sequences, int64_t length, int64_t heads, int64_t kv_heads,
                   int64_t head_width) {
  return {.dtype = DType::kBF16,
          .sequences = sequences,
          .length = length,
          .heads = heads,
          .head_width = head_width,
          .kv_heads = kv_heads};
}

Workload Packed(Workload workload, int64_t documents, int64_t longest) {
  workload.documents = documents;
  workload.longest_document = longest;
  return workload;
}

class CudnnPlans : public testing::TestWithParam<DescribedCard> {
 protected:
  static void SetUpTestSuite() { CHECK(dlopen("tests/cuda/libcuda.so.1", RTLD_NOW)) << dlerror(); }

  FusedLayout LayoutOf(const Workload& workload, bool deterministic) const {
    return FusedLayout::For(workload, {deterministic, GetParam().architecture});
  }
  absl::StatusOr<std::unique_ptr<Sdpa>> Build(const FusedLayout& layout, bool backward) const {
    return Sdpa::ForDescribedCard(GraphOf(layout, backward), GetParam().Properties(),
                                  GetParam().architecture);
  }

  // Both passes fit in what the memory plan reserves, and the backward pass leaves little unused.
  void ExpectPlansAsReserved(const Workload& workload, bool deterministic) const {
    const FusedLayout layout = LayoutOf(workload, deterministic);
    ASSERT_EQ(layout.Obstacle(), "");
    ASSERT_OK_AND_ASSIGN(const auto forward, Build(layout, /*backward=*/false));
    ASSERT_OK_AND_ASSIGN(const auto backward, Build(layout, /*backward=*/true));
    EXPECT_LE(forward->workspace_bytes(), layout.CudnnBytes());
    EXPECT_LE(backward->workspace_bytes(), layout.CudnnBytes());
    EXPECT_GE(backward->workspace_bytes() + (1 << 20), 0.97 * layout.CudnnBytes());
    EXPECT_LE(layout.CudnnBytes(), FusedLayout::kSliceBytes);
  }
};

TEST_P(CudnnPlans, Gpt2AtAFullBatch) {
  ExpectPlansAsReserved(Attending(64, 1024, 12, 12, 64), /*deterministic=*/true);
}

TEST_P(CudnnPlans, An8BLlamaAtLength8192StaysUnder2GiB) {
  Workload workload = Attending(8, 8192, 32, 8, 128);
  workload.widest = 128256;
  workload.norm_width = 4096;
  ExpectPlansAsReserved(workload, /*deterministic=*/true);
  EXPECT_LT(WorkspaceBytes(workload, LayoutOf(workload, /*deterministic=*/true)), int64_t{2} << 30);
}

// At this length, slices of the statistics start at addresses that are multiples of only 4 bytes.
TEST_P(CudnnPlans, AWindowInFp16AtAnOddLength) {
  Workload workload = Attending(2, 8191, 14, 2, 64);
  workload.dtype = DType::kF16;
  workload.window = 1024;
  ExpectPlansAsReserved(workload, /*deterministic=*/true);
}

TEST_P(CudnnPlans, PackedDocumentsThatRepeatTheirBits) {
  const Workload workload = Packed(Attending(2, 8192, 32, 8, 128), 100, 1024);
  if (GetParam().architecture == 80) {
    EXPECT_THAT(
        Build(LayoutOf(workload, /*deterministic=*/true), /*backward=*/true).status().message(),
        testing::HasSubstr("Deterministic algorithm is not supported"));
  } else {
    ExpectPlansAsReserved(workload, /*deterministic=*/true);
  }
}

TEST_P(CudnnPlans, PackedDocumentsWithAWindowAtFullSpeed) {
  Workload workload = Packed(Attending(4, 2048, 8, 2, 64), 30, 2048);
  workload.window = 512;
  ExpectPlansAsReserved(workload, /*deterministic=*/false);
}

INSTANTIATE_TEST_SUITE_P(Cards, CudnnPlans,
                         testing::Values(DescribedCard{"A100", 80, 108, 166912, 40},
                                         DescribedCard{"H100", 90, 132, 232448, 50},
                                         DescribedCard{"B200", 100, 148, 232448, 126}),
                         [](const auto& info) { return info.param.name; });

}  // namespace
}  // namespace lockstep::cuda
