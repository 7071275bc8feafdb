// Tests of the paths through cuDNN and cuBLASLt's epilogues, for the doubles and for a real GPU.
#pragma once

#include <optional>

#include "kernels/cuda/device.h"
#include "kernels/testing/op_fixture.h"

namespace lockstep {

// Instantiate it with a back end that opens a Gpu, in 16 bits.
class FastPathTest : public OpTest {
 public:
  static auto Precisions() { return testing::Values(DType::kF16, DType::kBF16); }

 protected:
  void SetUp() override {
    OpTest::SetUp();
    if (!IsSkipped() && gpu().card().architecture < 80)
      GTEST_SKIP() << "cuDNN's attention needs sm_80";
  }

  cuda::Gpu& gpu() const { return static_cast<cuda::Gpu&>(device()); }

  Workload WorkloadOf(const AttentionCase& shape) const;
  // Runs CheckAttention through cuDNN. Without `slice`, the batch is cut as a job's would be.
  void CheckFused(AttentionCase shape, bool deterministic,
                  std::optional<cuda::Slice> slice = std::nullopt);
};

}  // namespace lockstep
