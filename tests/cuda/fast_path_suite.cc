#include "tests/cuda/fast_path_suite.h"

#include <cmath>

#include "kernels/cuda/fused_attention.h"
#include "kernels/cuda/probe.h"
#include "kernels/errors.h"

namespace lockstep {

Workload FastPathTest::WorkloadOf(const AttentionCase& shape) const {
  return {.dtype = dtype(),
          .sequences = shape.sequences,
          .length = shape.length,
          .heads = shape.heads,
          .head_width = shape.width,
          .kv_heads = shape.heads / shape.group,
          .attention_scale = shape.scale,
          .window = shape.window,
          .documents = std::max<int64_t>(std::ssize(shape.offsets) - 1, 0),
          .longest_document = shape.longest};
}

void FastPathTest::CheckFused(AttentionCase shape, bool deterministic,
                              std::optional<cuda::Slice> slice) {
  const Workload workload = WorkloadOf(shape);
  auto layout = cuda::FusedLayout::For(workload, {deterministic, gpu().card().architecture});
  layout.slice = slice.value_or(layout.slice);
  ASSERT_OK(gpu().FuseAttention(layout));
  OpenStream(workload);
  shape.fused = true;
  CheckAttention(shape);
}

namespace {

TEST_P(FastPathTest, FusedAttentionMatchesTheDefinition) {
  CheckFused({2, 40, 2, 8}, /*deterministic=*/true);
  CheckFused({2, large_shapes() ? 300 : 33, 6, 64, 3, /*scale=*/0.1F}, /*deterministic=*/false);
}

TEST_P(FastPathTest, FusedAttentionKeepsToItsWindow) {
  CheckFused({1, 150, 2, 16, 2, 0, /*window=*/7}, /*deterministic=*/true);
}

TEST_P(FastPathTest, SlicesOfSequencesOrOfHeadsMakeUpTheWhole) {
  CheckFused({4, 24, 4, 16, 2}, /*deterministic=*/true, {{.batch = 2, .kv_heads = 2}});
  CheckFused({2, 21, 9, 16, 3}, /*deterministic=*/true, {{.batch = 1, .kv_heads = 1}});
}

TEST_P(FastPathTest, FusedAttentionKeepsToEachDocument) {
  const int architecture = gpu().card().architecture / 10;
  const bool deterministic =
      architecture == 9 || architecture == 10;  // cuDNN refuses that elsewhere.
  AttentionCase shape = {
      2, 60, 4, 16, 2, 0, 0, /*offsets=*/{0, 1, 1, 19, 60, 97, 120, 120}, /*longest=*/41};
  CheckFused(shape, deterministic, {{.batch = 3, .kv_heads = 2}});
  shape.window = 5;
  CheckFused(shape, deterministic, {{.batch = 1, .kv_heads = 1}});
}

// The graph alone says where cuDNN reads, so a mistake in it cannot pass for right.
TEST_P(FastPathTest, AWrongStrideGivesAWrongResult) {
  constexpr int64_t kLength = 16, kWidth = 8;
  const Workload workload = WorkloadOf({1, kLength, 1, kWidth});
  const Tensor qkv = Put(Random(kLength, 3 * kWidth));
  const op::Attention chunked = {qkv, kLength, 1, Output(kLength, kWidth),
                                 Output(1, kLength, DType::kF32)};
  Run(chunked);
  ASSERT_OK(gpu().FuseAttention(
      cuda::FusedLayout::For(workload, {.architecture = gpu().card().architecture})));
  const auto attend = [&](int64_t mistake) {
    const cuda::Card& card = gpu().card();
    cuda::SdpaGraph graph = cuda::GraphOf(
        cuda::FusedLayout::For(workload, {.architecture = card.architecture}), /*backward=*/false);
    graph.qkv_stride -= mistake;
    const auto part = [&](int index) { return qkv.Elements(index * kWidth, 1).data(); };
    const Tensor y = Output(kLength, kWidth);
    const auto plan = cuda::Sdpa::ForGpu(graph, card.index, card.architecture);
    if (!plan.ok()) return testing::AssertionFailure() << plan.status();
    EXPECT_OK((*plan)->Run(cuda::NativeStream(stream()),
                           {part(0), part(1), part(2), y.data(), chunked.log_sum_exp.data()},
                           Output(1, 1 << 14).data()));
    return Matches(y, Get(chunked.y), 8 * UnitRoundoff(dtype()));
  };
  EXPECT_TRUE(attend(0));
  EXPECT_FALSE(attend(kWidth));
}

TEST_P(FastPathTest, TheProbePassesWithAWindowAndDocuments) {
  const Workload workload =
      WorkloadOf({2, 48, 4, 16, 2, /*scale=*/1, /*window=*/9, /*offsets=*/{0, 48, 96}});
  EXPECT_OK(cuda::ProbeAndFuseAttention(gpu(), workload, /*deterministic=*/false));
}

double Gelu(double x) {
  return x / (1 + std::exp(-x * (op::kGeluLinear + op::kGeluCubic * x * x)));
}

// With 9 tokens of width 24 there is an algorithm. With 20 columns, or one token, there is none.
TEST_P(FastPathTest, GeluEpiloguesAndTheirFallBackMatchTheDefinition) {
  const absl::Status probed = cuda::ProbeAndUseGeluEpilogues(gpu(), dtype());
  if (large_shapes() && IsUnsupported(probed))
    GTEST_SKIP() << probed;  // A real card may lack them.
  ASSERT_OK(probed);
  for (const auto [tokens, width] : {std::pair{9, 24}, {9, 20}, {1, 24}}) {
    const Matrix x = Random(tokens, width), bias = Random(1, width), d_y = Random(tokens, width);
    Matrix doubling(width, width);
    for (int64_t c = 0; c < width; ++c) doubling(c, c) = 2;
    const op::Linear forward = {.x = Put(x),
                                .weight = Put(doubling),
                                .bias = Put(bias),
                                .y = Output(tokens, width),
                                .activated = Output(tokens, width)};
    const Tensor gradient = Output(tokens, width);
    const op::LinearGeluBackward backward = {
        {.x = forward.activated,
         .weight = forward.weight,
         .d_y = Put(d_y),
         .d_x = gradient,
         .d_weight = Output(width, width),
         .write = op::Write::kSet},
        {forward.y, gradient, Output(1, width, DType::kF32), op::Write::kSet}};
    Run(forward);
    Run(backward);
    const Matrix stored = Get(forward.y), stored_gradient = Get(gradient);
    Matrix y = x, activated = x, slopes = x, d_bias(1, width);
    for (int64_t t = 0; t < tokens; ++t) {
      for (int64_t c = 0; c < width; ++c) {
        y(t, c) = 2 * x(t, c) + bias(0, c);
        activated(t, c) = Gelu(y(t, c));
        slopes(t, c) =
            2 * d_y(t, c) * (Gelu(stored(t, c) + 1e-5) - Gelu(stored(t, c) - 1e-5)) / 2e-5;
        d_bias(0, c) += stored_gradient(t, c);
      }
    }
    EXPECT_TRUE(Matches(forward.y, y, SumSlack(1)));
    // y, which is below 8, may be rounded first. The hardware's tanh is good to about 2^-11.
    EXPECT_TRUE(Matches(forward.activated, activated, 4 * UnitRoundoff(dtype())));
    EXPECT_TRUE(Matches(gradient, slopes, 0x1p-11));
    EXPECT_TRUE(Matches(backward.gelu.d_bias, d_bias, SumSlack(tokens, 4)));
  }
}

TEST_P(FastPathTest, TheGeluEpilogueServesFrozenParameters) {
  const absl::Status probed = cuda::ProbeAndUseGeluEpilogues(gpu(), dtype());
  if (large_shapes() && IsUnsupported(probed)) GTEST_SKIP() << probed;
  ASSERT_OK(probed);
  CheckFrozenLinearGelu(/*width=*/24);
}

}  // namespace
}  // namespace lockstep
